"""This package trains a chat model on its own sampled replies, so that it reasons in fewer forward passes."""
