"""Benchmarks, their adapters and their grading."""
