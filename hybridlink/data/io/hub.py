"""The Hub gives a file as `hf://datasets/OWNER/NAME/FILE`, and a data set as `OWNER/NAME`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hybridlink.errors import InputError

_SCHEME = "hf://"
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|gz|zip|xlsx?)$", re.IGNORECASE)


def is_data_set(name: str) -> bool:
    """Tell a Hub data set's id. A local file of that name wins, and a name with a file's suffix is never an id."""
    if name.startswith(_SCHEME):
        return bool(re.fullmatch(r"hf://datasets/[^/]+/[^/]+/?", name))
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not _FILE_ENDING.search(name) and not Path(name).exists()


def local_file(name: str) -> Path:
    """Return the path of a local file, or of a Hub file's copy in the cache."""
    if not name.startswith(_SCHEME):
        return Path(name).expanduser()
    from huggingface_hub import hf_hub_download, parse_hf_uri

    with _fetching(name):
        uri = parse_hf_uri(name)
        return Path(hf_hub_download(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision))


def data_set_rows(name: str, config: str | None, split: str | None) -> Iterator[dict[str, Any]]:
    from datasets import load_dataset

    repository, _, revision = name.removeprefix(f"{_SCHEME}datasets/").rstrip("/").partition("@")
    with _fetching(name):
        rows = load_dataset(repository, config, split=split, revision=revision or None)
    if split is None:
        if len(rows) > 1:
            raise InputError(f"{name}: give a `split`; it has {', '.join(rows)}")
        (rows,) = rows.values()
    return iter(rows)


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The libraries raise their HTTP client's errors as well as their own.
        reason = " ".join(str(error).split())[:300]
        if "gated" in f"{type(error).__name__} {error}".lower():
            page = "/".join(name.removeprefix(f"{_SCHEME}datasets/").split("/")[:2]).partition("@")[0]
            reason = f"it is gated: accept its terms at https://huggingface.co/datasets/{page}, then set HF_TOKEN"
        raise InputError(f"{name}: no such file here, and the Hub does not give it ({reason})") from None
