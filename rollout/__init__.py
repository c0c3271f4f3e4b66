"""Generation: the decoding rules, the engine and its back ends, the agent, and the Ray workers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybridlink.decoding import Rules, Sampling
    from hybridlink.episode import Episode
    from rollout.agent import Agent

__all__ = ["Agent", "Episode", "Rules", "Sampling"]
_HOMES = {"Agent": "rollout.agent", "Episode": "hybridlink.episode", "Rules": "hybridlink.decoding"}
_HOMES["Sampling"] = _HOMES["Rules"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that a command's `--help` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'rollout' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
