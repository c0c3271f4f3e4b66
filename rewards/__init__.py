"""This package extracts answers, scores them and computes rewards."""
