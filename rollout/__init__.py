"""This package generates episodes. It has the engine and its back ends, the agent, the server and the Ray workers."""

import importlib.util
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybridlink.config.generation import Rules, Sampling
    from hybridlink.episode import Episode
    from rollout.agent import Agent

__all__ = ["Agent", "Episode", "Rules", "Sampling"]
_HOMES = {"Agent": "rollout.agent", "Episode": "hybridlink.episode", "Rules": "hybridlink.config.generation"}
_HOMES["Sampling"] = _HOMES["Rules"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that a command's `--help` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'rollout' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def _report_shadows() -> None:
    """Our packages have common names. An agent cannot do without `tools`; the others serve training and scoring."""
    root = Path(__file__).resolve().parents[1]
    for name in ("tools", "rewards", "eval"):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent != root / name:
            message = f"{spec.origin} shadows HybridLink's `{name}` package; rename it, or run Python with -P"
            if name == "tools":
                raise ImportError(message)
            warnings.warn(message, stacklevel=3)


_report_shadows()
