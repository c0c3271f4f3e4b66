"""This module migrates a run folder's `config.yaml`, which may hold keys that no longer exist."""

from typing import Any

_ANY = object()  # A key with this value never changed what a run learns.
# Each key is listed with the value at which it did nothing. For a section, only the listed part has to match.
RETIRED: dict[str, Any] = {
    "rollout.overlap": False,
    "chunking": "clause",
    "densities": [],
    "share_prefixes": _ANY,
    "stages.link_refit": {"epochs": 0},
    "stages.self_conditioned.self_distillation": 0,
}


def migrated(values: dict[str, Any]) -> dict[str, Any]:
    """Return a stored config in today's keys. A run with `overlap` goes on with a staleness of one step."""
    if isinstance(rollout := values.get("rollout"), dict) and rollout.get("overlap"):
        values = values | {"rollout": rollout | {"overlap": False, "max_staleness": 1}}
    return _without_retired(values)


def _without_retired(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Drop the retired keys that did nothing. The others stay, since the run cannot go on without their effect."""
    return {
        name: _without_retired(value, f"{prefix}{name}.") if isinstance(value, dict) else value
        for name, value in values.items()
        if not _is_idle(f"{prefix}{name}", value)
    }


def _is_idle(key: str, value: Any) -> bool:
    idle = RETIRED.get(key, ...)
    if isinstance(idle, dict) and isinstance(value, dict):
        return idle.items() <= value.items()
    return idle is _ANY or value == idle
