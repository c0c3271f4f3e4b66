"""`Sample` is moving to `losses`."""

from hybridlink.training.rl.losses import Sample

__all__ = ["Sample"]
