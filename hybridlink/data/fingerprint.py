"""A fingerprint covers everything outside the settings that decides a result: weights, data, code and the sandbox.

A fingerprint maps the name of each input to a hash of its content, so that a refusal can name what changed. Its
names are local paths, so it is stored beside a result and never published.
"""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from hybridlink.data.io import hub
from hybridlink.utils.digests import description_digest, file_digest, source_digests, weights_digest
from tools.settings import MCP_PREFIX

Fingerprint = dict[str, str]
SANDBOX = "the sandbox"
_SCRIPTS = (".py", ".pkl", ".js", ".mjs", ".cjs", ".ts", ".sh")


def fingerprint(
    settings: BaseModel | None = None,
    models: Mapping[str, Path] | None = None,
    data: Iterable[Any] = (),
    sandbox: str | None = None,
) -> Fingerprint:
    """Hash the inputs of a job.

    `settings` is searched for the search corpus and for the source of tools, rewards and environments. `models` maps
    the user's name for a model to its folder. Each of `data` is a `Source` or the name of a file.
    """
    found: dict[str, str | None] = {SANDBOX: sandbox}
    for name, folder in (models or {}).items():
        found[f"the model {name}"] = weights_digest(folder)
        found[f"the config or tokenizer of {name}"] = description_digest(folder)
    values = settings.model_dump(mode="json") if settings else {}
    for source in filter(None, [*data, values.get("search", {}).get("corpus")]):
        parts = (str(source),) if isinstance(source, str | Path) else (source.path, source.config, source.split)
        found[" ".join(filter(None, parts))] = data_digest(*parts)
    for script in _scripts(values, Path()):
        if script.suffix != ".pkl":
            found |= source_digests(script)
        elif (stable := script.with_suffix(".digest")).is_file():  # The same class never pickles to the same bytes.
            found[f"the code that was given from Python as {script.stem}"] = stable.read_text()
    return {name: digest for name, digest in found.items() if digest}


def changed_input(stored: Mapping[str, str], current: Mapping[str, str]) -> str | None:
    """Name the first input that differs. An input that the stored fingerprint lacks cannot be checked, and passes."""
    for name, digest in stored.items():
        if current.get(name) != digest:
            return f"{name} ({digest}, now {current.get(name)})" if name == SANDBOX else name
    return None


def data_digest(name: str, config: str | None = None, split: str | None = None) -> str | None:
    """Hash a data file or a Hub data set. Generated data and pipes have no hash."""
    if hub.is_data_set(name):
        digest = hashlib.sha256()
        for row in hub.data_set_rows(name, config, split):
            digest.update(json.dumps(row, default=str).encode())
        return digest.hexdigest()
    return file_digest(path) if (path := hub.local_file(name)).is_file() else None


def _scripts(value: Any, folder: Path) -> Iterator[Path]:
    """Find the source files that settings name, as FILE.py:NAME or as a word of a command line."""
    if isinstance(value, dict):
        for item in value.values():
            yield from _scripts(item, Path(value["cwd"]) if "command" in value and "cwd" in value else folder)
    elif isinstance(value, list):
        for item in value:
            yield from _scripts(item, folder)
    elif isinstance(value, str) and value.startswith(MCP_PREFIX):
        yield from _scripts(shlex.split(value.removeprefix(MCP_PREFIX)), folder)
    elif isinstance(value, str):
        path = folder / re.sub(r":\w+$", "", value)
        if path.suffix in _SCRIPTS and os.path.isfile(path):
            yield path
