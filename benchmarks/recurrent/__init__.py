"""Times batched generation on a model with recurrent layers, beside transformers."""
