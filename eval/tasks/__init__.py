"""This package loads benchmarks and grades their answers."""
