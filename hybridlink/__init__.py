"""HybridLink trains, evaluates and runs agents that think in latent space and act in text."""

import importlib
import os
import pkgutil
from typing import Any

__version__ = "0.1.0"
_HOMES = {
    "Agent": "rollout.agent:Agent",
    "audit": "eval.interpret.api:audit",
    "compress": "hybridlink_compress.api:compress",
    "convert": "hybridlink.data.convert.job:convert",
    "evaluate": "eval.runner.api:evaluate",
    "export": "hybridlink.model.export:export_model",
    "train_rl": "hybridlink.training.api:train_rl",
    "train_sft": "hybridlink.training.api:train_sft",
}
__all__ = [*_HOMES]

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
    importlib.import_module("rollout")  # That import reports a user's file that shadows one of our packages.
    return pkgutil.resolve_name(_HOMES[name])
