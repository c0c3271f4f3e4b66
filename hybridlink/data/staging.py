"""Rows, functions and classes from Python are written to files, from which ranks and workers read them."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from hybridlink.errors import InputError
from hybridlink.utils.files import partial_name, publish, write_text

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]  # Data is a name, or rows such as a `datasets.Dataset`.
Code = str | Callable[..., Any]  # Code is a reference as in a config, or the function or class itself.
Reward = Code | Mapping[str, Any]  # A mapping has the `function` and its settings, such as `weight`.


class Staging:
    """Each method gives what a config file would hold in its argument's place."""

    def __init__(self, output: Path, writes: bool = True) -> None:
        """Where there are several ranks, only one of them `writes`."""
        self.folder, self._writes = output / "inputs", writes

    def data(self, data: Data, key: str) -> str:
        """Rows are named by their content, so a run resumes with equal rows and refuses others."""
        if isinstance(data, str | os.PathLike):
            return os.fspath(data)
        if isinstance(data, Mapping):
            raise InputError(f"{key}: expected rows, and got a mapping of {', '.join(map(str, data))}; pick one split")
        rows = data.with_format(None) if hasattr(data, "with_format") else data
        if not (lines := [_line(row, f"{key}, row {number}") for number, row in enumerate(rows, 1)]):
            raise InputError(f"{key}: has no rows")
        digest = hashlib.sha256()
        for line in lines:
            digest.update(line.encode())
        path = self.folder / f"{key}-{digest.hexdigest()[:12]}.jsonl"
        if self._writes:
            write_text(path, lines)
        return os.fspath(path)

    def code(self, value: Code, key: str) -> str:
        """A plain module's object is named by its file. What a notebook or a script defines is pickled whole."""
        if isinstance(value, str):
            return value
        name = getattr(value, "__name__", "")
        if not (callable(value) and name.isidentifier()):
            raise InputError(f"{key}: expected a class, a function made with `def`, or FILE.py:NAME; got {value!r}")
        module = sys.modules.get(value.__module__)
        if module and module.__name__ != "__main__" and not module.__package__ and vars(module).get(name) is value:
            return f"{module.__file__}:{name}"
        from datasets.fingerprint import Hasher

        try:
            pickled = cloudpickle.dumps({name: value})
        except Exception as error:
            raise InputError(f"{key}: {name} runs in other processes, and cannot be pickled: {error}") from None
        path = self.folder / f"{key}.pkl"
        if self._writes:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial_name(path).write_bytes(pickled)
            publish(partial_name(path), path)
            write_text(path.with_suffix(".digest"), [Hasher.hash(value)])  # The run's fingerprint reads this.
        return f"{path}:{name}"

    def tools(self, tools: Iterable[Code] | None) -> dict[str, Any]:
        """Return the config's keys `tools` and `plugins`."""
        if tools is None:
            return {}
        tools = [tools] if isinstance(tools, str) else [*tools]
        functions = [self.code(tool, f"tool-{index}") for index, tool in enumerate(tools) if not isinstance(tool, str)]
        names = [tool if isinstance(tool, str) else tool.__name__ for tool in tools]
        return {"tools": names} | ({"plugins": {"functions": functions}} if functions else {})

    def rewards(self, rewards: Reward | Iterable[Reward]) -> list[dict[str, Any]]:
        given = [rewards] if isinstance(rewards, str | Mapping) or callable(rewards) else rewards
        terms = (term if isinstance(term, Mapping) else {"function": term} for term in given)
        return [
            {**term, "function": self.code(term.get("function", ""), f"reward-{index}")}
            for index, term in enumerate(terms)
        ]

    def environment(self, environment: Code | Mapping[str, Code] | None) -> dict[str, Any]:
        if isinstance(environment, Mapping):
            numbered = enumerate(environment.items())
            return {
                "environment": {name: self.code(value, f"environment-{index}") for index, (name, value) in numbered}
            }
        return {} if environment is None else {"environment": self.code(environment, "environment")}


def _line(row: Any, where: str) -> str:
    if not isinstance(row, Mapping):
        raise InputError(f"{where}: expected a mapping of columns, and got {type(row).__name__}")
    try:
        return json.dumps(dict(row), default=_plain) + "\n"
    except TypeError as error:
        raise InputError(f"{where}: {error}") from None


def _plain(value: Any) -> Any:
    """Convert to JSON the dates and NumPy values that Arrow and pandas give."""
    for method in ("isoformat", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a value of type {type(value).__name__} is not JSON")
