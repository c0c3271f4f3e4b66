"""An allow-list filters the settings that leave the machine, in a checkpoint, a model card, a tracker or a report.

Numbers and switches pass. Text passes only under a key that is listed here, so a new setting is private until
someone decides otherwise. Command lines, URLs and the names of environment variables are under no listed key.
"""

import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

WITHHELD = "withheld"
# These keys hold a choice or an identifier, which passes if it is a single word.
_WORDS = {
    "stage", "link", "format", "loss", "lr_schedule", "average", "scorer", "backend", "exit_rule", "at_tool_cap",
    "draft", "chunking", "weight_transport", "sandbox", "decimals", "config", "split", "targets", "tools",
    "bonus_tools", "requires", "report_to", "method", "task", "dtype",
}  # fmt: skip
# These keys hold a file or a folder, of which only the name passes.
_FILES = {"path", "data", "model", "teacher", "control", "corpus", "deepspeed", "output", "function", "functions"}
# These keys hold text that the model reads, which whoever runs the model needs.
_PROMPTS = {"system_prompt", "instruction"}
_WORD = r"[\w.+-]+"
_REFERENCE = rf"{_WORD}\.(?:py|pkl):\w+"


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Keep what may be published of settings in JSON form. A second pass changes nothing."""
    public = _public(settings, "")
    model = settings.get("model")
    may_be_hub_id = isinstance(model, str) and re.fullmatch(rf"\w[\w.-]*(/{_WORD})?", model)
    if may_be_hub_id and not (settings.get("local_model") or os.path.exists(str(model))):
        public["model"] = model
    return public


def public_name(path: object) -> str:
    """Name a file or a model without saying where it lies. A run's `final` and `best` keep the run's name."""
    text = str(path)
    if "://" in text and not text.startswith("hf://"):
        return WITHHELD
    parts = [part for part in PurePosixPath(text).parts if part not in ("/", "..", "~")]
    parts = parts[-2:] if parts[-1:] in (["final"], ["best"]) else parts[-1:]
    plain = parts and all(re.fullmatch(rf"{_REFERENCE}|[\w.+,() -]+", part) and " -" not in part for part in parts)
    return "/".join(parts) if plain else WITHHELD


def _public(value: Any, key: str) -> Any:
    """Return `...` for a value that may not pass."""
    if isinstance(value, Mapping):
        named = ((name, item) for name, item in value.items() if re.fullmatch(_WORD, str(name)))
        items = {name: _public(item, key if key == "environment" else name) for name, item in named}
        return {name: item for name, item in items.items() if item is not ...}
    if isinstance(value, list | tuple):
        kept = [item for item in (_public(item, key) for item in value) if item is not ...]
        return kept if kept or not value else ...
    if value is None or isinstance(value, int | float) or key in _PROMPTS:
        return value
    if key == "environment":
        return _environment_name(str(value))
    if key in _FILES:
        return public_name(value)
    return value if key in _WORDS and re.fullmatch(_WORD, str(value)) else ...


def _environment_name(reference: str) -> str:
    """A class keeps its name. A stored recipe may hold any tail of a command line or a URL, so nothing else does."""
    if reference.startswith("mcp:") or reference == "mcp":
        return "mcp"
    if reference.startswith(("http://", "https://")) or reference == "openenv":
        return "openenv"
    name = reference.rpartition("/")[2]
    return name if re.fullmatch(_REFERENCE, name) else WITHHELD
