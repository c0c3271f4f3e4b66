"""This module builds the score matrix of bm25s in two passes over batches of passages.

bm25s itself holds every token of the corpus in Python lists, and then sorts all postings at once. Here the batches
wait on disk, and memory holds only the vocabulary and the result, at 8 bytes a posting.
"""

from array import array
from typing import IO, Any

import numpy as np


class Postings:
    def __init__(self, scratch: IO[bytes]) -> None:
        self.vocabulary: dict[str, int] = {}
        self._scratch, self._batches = scratch, 0
        self._lengths = array("i")  # [passages]
        self._document_frequencies = array("q")  # [terms]

    def add(self, passages: list[list[int]], vocabulary: dict[str, int]) -> None:
        """Add a batch as `bm25s.tokenize` gives it, with token ids of its own."""
        term_of = np.empty(len(vocabulary), np.int64)
        for word, token in vocabulary.items():
            term_of[token] = self.vocabulary.setdefault(word, len(self.vocabulary))
        lengths = [len(tokens) for tokens in passages]
        terms = term_of[[token for tokens in passages for token in tokens]]
        rows = np.repeat(np.arange(len(passages)), lengths)
        pairs, frequencies = np.unique(terms * len(passages) + rows, return_counts=True)  # They sort by term first.
        terms, rows = np.divmod(pairs, len(passages))
        np.save(self._scratch, np.array([terms, rows + len(self._lengths), frequencies], np.int32))
        self._batches += 1
        self._lengths.extend(lengths)
        self._document_frequencies.extend([0] * (len(self.vocabulary) - len(self._document_frequencies)))
        np.add.at(np.asarray(self._document_frequencies), terms, 1)

    def score_matrix(self, k1: float, b: float) -> dict[str, Any]:
        """Compute Lucene's BM25 as a matrix of shape [passages, terms], in compressed sparse columns."""
        lengths, document_frequencies = np.asarray(self._lengths), np.asarray(self._document_frequencies)
        idf = np.log(1 + (len(lengths) - document_frequencies + 0.5) / (document_frequencies + 0.5)).astype(np.float32)
        saturation = k1 * (1 - b + b * lengths / lengths.mean())
        indptr = np.concatenate([[0], np.cumsum(document_frequencies)])
        data, indices, filled = np.empty(indptr[-1], np.float32), np.empty(indptr[-1], np.int32), indptr[:-1].copy()
        self._scratch.seek(0)
        for _ in range(self._batches):
            terms, rows, frequencies = np.load(self._scratch)
            places = filled[terms] + np.arange(len(terms)) - np.searchsorted(terms, terms)
            data[places], indices[places] = idf[terms] * (frequencies / (saturation[rows] + frequencies)), rows
            np.add.at(filled, terms, 1)
        return {"data": data, "indices": indices, "indptr": indptr, "num_docs": len(lengths)}
