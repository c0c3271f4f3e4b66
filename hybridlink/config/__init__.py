"""Typed settings: the loader, and the settings of generation, back ends and runs."""
