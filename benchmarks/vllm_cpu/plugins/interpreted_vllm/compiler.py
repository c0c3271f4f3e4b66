"""Triton wants a compiler of each back end. The interpreter never calls it, so any will do."""

from triton.backends.nvidia.compiler import CUDABackend

__all__ = ["CUDABackend"]
