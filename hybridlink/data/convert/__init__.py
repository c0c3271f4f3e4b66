"""Converters from public data layouts to trajectories."""
