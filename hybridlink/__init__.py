"""Agents that think in latent space and act in text: train them, evaluate them and run them."""

import importlib
import os
from typing import Any

__version__ = "0.1.0"
__all__ = ["Agent", "evaluate", "train_rl", "train_sft"]
_HOMES = {
    "Agent": "rollout.agent",
    "evaluate": "eval.runner.api",
    "train_rl": "hybridlink.training.api",
    "train_sft": "hybridlink.training.api",
}

# The libraries underneath report usage unless told not to. A user's own setting wins.
for _name, _value in {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}.items():
    os.environ.setdefault(_name, _value)


def __getattr__(name: str) -> Any:
    """Import on first use, so that a command's `--help` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'hybridlink' has no attribute {name!r}")
    importlib.import_module("rollout")  # it reports a user's file that shadows one of our packages
    return getattr(importlib.import_module(_HOMES[name]), name)
