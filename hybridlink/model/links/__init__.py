"""The links that turn a hidden state into the input of a latent step."""
