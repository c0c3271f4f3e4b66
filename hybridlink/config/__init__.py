"""This package holds the config loader, and the typed settings of generation, back ends and runs."""
