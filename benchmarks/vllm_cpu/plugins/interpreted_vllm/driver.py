"""Triton wants a driver of each back end. The interpreter never calls it, so any will do."""

from triton.backends.nvidia.driver import CudaDriver

__all__ = ["CudaDriver"]
