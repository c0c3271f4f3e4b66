"""This package runs models on tasks, and stores their episodes and results."""
