"""This package finds the answer in an output, and compares it with the gold answer."""
