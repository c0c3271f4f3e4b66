"""`make latent-rl` tests whether rewards alone can improve latent thoughts, on the toy of `make proof`."""
