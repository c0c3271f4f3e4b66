"""These functions hash weights, files, source code and JSON values, for `hybridlink.data.fingerprint`."""

import ast
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[2]


def value_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def weights_digest(folder: Path) -> str:
    """Hash 256 evenly spaced blocks of each weight file. Evaluations store this value, so it must never change."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            for block in range(256):
                file.seek(path.stat().st_size * block // 256)
                digest.update(file.read(1 << 14))
    return digest.hexdigest()[:16]


def description_digest(folder: Path) -> str:
    """Hash the files beside a model's weights that decide what it writes, such as its prompt and its tokenizer."""
    names = ("config.json", "hybridlink.json", "chat_template.jinja", "tokenizer.json", "adapter.pt")
    return value_digest([file_digest(folder / name) for name in names if (folder / name).is_file()])


def checkpoint_digest(folder: Path) -> str:
    return value_digest([weights_digest(folder), description_digest(folder)])


def measured_on(result: Mapping[str, Any], folder: Path) -> bool:
    """Tell whether a stored result is of this very checkpoint. Some results have a hash of the weights alone."""
    if "config_digest" in result:
        return result["config_digest"] == checkpoint_digest(folder)
    return result.get("fingerprint") == weights_digest(folder)


@functools.cache
def package_digest() -> str:
    """Hash all of our code that can stand between a data file and its token ids, so that no list can miss a file."""
    files = sorted(path for package in ("hybridlink", "tools") for path in (_ROOT / package).rglob("*.py"))
    return value_digest([file_digest(path) for path in files])


def source_digests(script: Path) -> dict[str, str]:
    """Hash a script and every module in its folder that it imports, directly or not. The keys are their paths."""
    digests, waiting = dict[str, str](), [script]
    while waiting:
        if str(path := waiting.pop()) not in digests:
            digests[str(path)] = file_digest(path)
            waiting += _local_imports(path, script.parent)
    return digests


def _local_imports(path: Path, root: Path) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):  # It is not Python, or whatever runs it will report the error.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            folder, modules = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            folder = path.parents[min(node.level, len(path.parents)) - 1] if node.level else root
            modules = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for parts in (module.split(".") for module in modules):
            if folder == _ROOT and parts[0] in ("hybridlink", "tools", "rewards", "rollout", "eval"):
                continue  # An upgrade of HybridLink itself does not make a run stale.
            for depth in range(1, len(parts) + 1):
                stem = folder.joinpath(*parts[:depth])
                yield from filter(Path.is_file, (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"))
