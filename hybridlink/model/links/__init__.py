"""A link turns a hidden state into the input of a latent step."""
