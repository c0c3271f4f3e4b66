"""`make gpu-check`: does HybridLink work on this GPU, and how fast? It downloads nothing."""
