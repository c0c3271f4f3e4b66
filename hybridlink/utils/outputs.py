"""A command replaces or deletes only what it wrote, and only when it is asked to.

A file that the user names with --out is replaced only under --overwrite. In a folder, a command lists its own files
as glob patterns, and everything else there is the user's.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hybridlink.errors import InputError
from hybridlink.utils.files import discard, naming, publish, scratch_folder


def check_files(outputs: Iterable[Path | None], overwrite: bool, inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuse, before any work is done, to replace an input, or any other file without `overwrite`."""
    protected = {Path(path).expanduser().resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in protected:
            raise InputError(f"--out would replace the input file {path}")
        if path.is_dir():
            raise InputError(f"{path} is a folder; name a file")
        if path.is_file() and path.stat().st_size and not overwrite:
            raise InputError(f"{path} exists; choose another --out, or pass --overwrite to replace it")


def own_files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return list(dict.fromkeys(path for pattern in patterns for path in sorted(folder.glob(pattern))))


def check_folder(folder: Path, patterns: Iterable[str], marker: str, overwrite: bool, what: str) -> None:
    """Refuse a folder in which our `patterns` match, unless its `marker` file shows it to be `what` and we may."""
    if folder.is_file():
        raise InputError(f"{folder} is a file; name a folder")
    if found := own_files(folder, patterns):
        if not (folder / marker).exists():
            raise InputError(f"{folder} holds {found[0].name} and is not {what}; name a new folder")
        if not overwrite:
            raise InputError(f"{folder} holds {what}; pass --overwrite to replace it")


def remove_own(folder: Path, patterns: Iterable[str]) -> None:
    for path in own_files(folder, patterns):
        if path.is_dir() and not path.is_symlink():
            discard(path)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def replacing_own(folder: Path, patterns: Iterable[str]) -> Iterator[Path]:
    """Yield an empty folder to fill. Its files then take the place of those in `folder` that match `patterns`."""
    try:
        with scratch_folder(folder / ".partial") as partial, naming(folder):
            yield partial
            remove_own(folder, patterns)
            for path in sorted(path for path in partial.rglob("*") if path.is_file()):
                (target := folder / path.relative_to(partial)).parent.mkdir(parents=True, exist_ok=True)
                publish(path, target)
    finally:
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
