"""Files and folders are written atomically, so that a crash leaves either the old one or the new one."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from safetensors import SafetensorError

from hybridlink.errors import InputError


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def publish(partial: Path, path: Path) -> None:
    """Flush a finished file or folder to disk, then give it its name."""
    for part in (partial, *partial.rglob("*")):
        # safetensors writes mode 0600 whatever the umask, which the folder's mode reflects.
        if part.suffix == ".safetensors":
            with suppress(PermissionError):  # A mounted bucket has no modes.
                part.chmod(part.parent.stat().st_mode & 0o666)
        descriptor = os.open(part, os.O_RDONLY)
        try:
            with naming(path):
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
    if path.is_dir():
        discard(path)
    partial.replace(path)


def discard(folder: Path) -> None:
    """Remove a folder. It loses its name first, so a half-removed one is never taken for whole."""
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    folder.rename(doomed)
    shutil.rmtree(doomed)


@contextmanager
def scratch_folder(partial: Path) -> Iterator[Path]:
    """Yield `partial` as an empty folder, and remove what is left of it afterwards."""
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    with scratch_folder(partial_name(path)) as partial, naming(path):
        yield partial
        publish(partial, path)


@contextmanager
def locked(folder: Path, activity: str) -> Iterator[None]:
    """Make the folder if need be, and keep other processes from working in it."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as file:
        lock(file, f"{folder}: another process is {activity} in this folder")
        yield


def lock(file: IO, refusal: str) -> None:
    """Lock a file until it is closed, or raise `refusal` if another process holds the lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(refusal) from None
    except OSError:
        pass  # Some cluster file systems have no locks.


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the path to the error of a failed write, which lacks it when the disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def writing_tensors(folder: Path) -> Iterator[None]:
    """Turn the errors with which torch and safetensors report a full disk into an OSError that says so."""
    try:
        with naming(folder):
            yield
    except (RuntimeError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"{folder} could not be written ({reason}). Is the disk full? Earlier checkpoints are intact"
        ) from None


def write_text(path: Path, pieces: Iterable[str]) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name(path)
    try:
        with naming(path), partial.open("w", encoding="utf-8") as file:
            file.writelines(pieces)
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, [json.dumps(value, indent=2), "\n"])


def write_jsonl(path: Path, records: Iterable[Any]) -> None:
    write_text(path, (json.dumps(record) + "\n" for record in records))


def append_jsonl(path: Path, records: Iterable[Any]) -> None:
    with naming(path), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object")
    return value
