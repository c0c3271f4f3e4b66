"""This package reads latent thoughts, and audits whether they matter."""
