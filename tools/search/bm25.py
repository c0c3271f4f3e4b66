"""A BM25 index lives in a folder. Scores and passages are memory-mapped, so a node's workers share one copy."""

import itertools
import json
import mmap
import os
import re
import tempfile
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

# bm25s starts JAX where that is installed, and JAX would take three quarters of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import bm25s
import numpy as np
import Stemmer

from tools.base import ToolUnavailable
from tools.search.postings import Postings
from tools.search.tool import Passage

FORMAT_VERSION = 1  # It covers the files and the way that text is split into words.
_BATCH = 4096  # The words of this many passages are in memory at once.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # In Chinese and Japanese, each character counts as a word.
_WORD = rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+"


def write_index(passages: Iterable[Passage], folder: Path) -> None:
    offsets = array("q", [0])

    def stored() -> Iterator[str]:
        with (folder / "passages.jsonl").open("wb") as file:
            for passage in passages:
                offsets.append(offsets[-1] + file.write(json.dumps([passage.title, passage.text]).encode() + b"\n"))
                yield f"{passage.title} {passage.text}"

    scorer, texts = bm25s.BM25(), stored()
    with tempfile.TemporaryFile(dir=folder) as scratch:
        postings = Postings(scratch)
        while batch := list(itertools.islice(texts, _BATCH)):
            postings.add(*_words(batch, as_ids=True))
        if not postings.vocabulary:
            raise ToolUnavailable("the corpus holds no word that can be searched for")
        scorer.scores = postings.score_matrix(scorer.k1, scorer.b)
    scorer.vocab_dict, scorer.nonoccurrence_array = postings.vocabulary, None
    scorer.save(folder)
    np.save(folder / "offsets.npy", np.asarray(offsets))


class Bm25Index:
    def __init__(self, folder: Path) -> None:
        self._scorer = bm25s.BM25.load(folder, mmap=True)
        self._offsets = np.load(folder / "offsets.npy", mmap_mode="r")
        with (folder / "passages.jsonl").open("rb") as file:
            self._passages = mmap.mmap(file.fileno(), int(self._offsets[-1]), access=mmap.ACCESS_READ)

    def __call__(self, query: str, count: int) -> list[Passage]:
        """Return only passages that share a word with the query. Equal scores keep the corpus's order."""
        scores = self._scorer.get_scores_from_ids(self._scorer.get_tokens_ids(_words([query], as_ids=False)[0]))
        matches = np.flatnonzero(scores)
        if len(matches) > count:
            matches = matches[scores[matches] >= np.partition(scores[matches], -count)[-count]]
        best = matches[np.argsort(-scores[matches], kind="stable")[:count]]
        return [Passage(*json.loads(self._passages[self._offsets[row] : self._offsets[row + 1]])) for row in best]


def _words(texts: Iterable[str], as_ids: bool) -> Any:
    stemmer = Stemmer.Stemmer("english")  # It is new each time, since threads may not share one.
    return bm25s.tokenize(
        map(_unaccented, texts), token_pattern=_WORD, stemmer=stemmer, return_ids=as_ids, show_progress=False
    )


def _unaccented(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)))
