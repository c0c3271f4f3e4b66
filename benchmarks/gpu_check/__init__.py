"""`make gpu-check` tells whether HybridLink works on this GPU, and how fast it is. It downloads nothing."""
