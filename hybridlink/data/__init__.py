"""This package reads, generates and converts problems and trajectories."""
