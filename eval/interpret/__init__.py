"""Reading latent thoughts, and auditing that they matter."""
