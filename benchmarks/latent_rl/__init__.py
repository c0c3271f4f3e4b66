"""Whether rewards alone can improve latent thoughts, on the toy of `make proof`."""
