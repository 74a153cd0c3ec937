"""BM25, through bm25s: building it from an index's passages, and searching it."""

import array
import itertools
import types
from collections.abc import Iterator, Sequence

import bm25s
import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import Location
from criticr_jax.data.progress import progress
from criticr_jax.data.retriever import RankedList
from criticr_jax.data.seals import publish_sealed, require_whole
from criticr_jax.data.storage import local_copy
from criticr_jax.data.words import split_words
from criticr_jax.models.machine import GIB
from criticr_jax.retrieval.passage_store import PassageStore
from criticr_jax.retrieval.rankings import Ranking
from criticr_jax.retrieval.shards import REMEDY

FOLDER = "bm25"
_PASSAGES_AT_ONCE = 8192
# Measured, for each distinct word of each passage.
_BYTES_PER_POSTING = 40
# What Anserini uses, and so the BM25 baselines of the retrieval literature.
_SATURATION, _LENGTH_WEIGHT = 0.9, 0.4


def build_bm25(index: Location, store: PassageStore, language: str, free_memory: int) -> None:
    """bm25s builds its whole matrix in memory."""
    rows = np.linspace(0, len(store) - 1, min(len(store), _PASSAGES_AT_ONCE)).astype(int)
    sizes = [len(set(words)) for words in split_words(store.contents(rows), language)]
    if (needed := _BYTES_PER_POSTING * np.mean(sizes) * len(store)) > free_memory:
        raise CriticrError(
            f"BM25 needs about {needed / GIB:.1f} GiB to build, and {free_memory / GIB:.1f} are "
            "free. Repeat the command on a larger machine."
        )
    vocabulary: dict[str, int] = {}
    documents = _Documents()
    with progress("Reading words", len(store)) as advance:
        for start in range(0, len(store), _PASSAGES_AT_ONCE):
            span = range(start, min(start + _PASSAGES_AT_ONCE, len(store)))
            for words in split_words(store.contents(span), language):
                documents.append([vocabulary.setdefault(word, len(vocabulary)) for word in words])
            advance(len(span))
    if not vocabulary:
        raise CriticrError("No passage holds a word that BM25 can index. Check the corpus.")
    scorer = bm25s.BM25(k1=_SATURATION, b=_LENGTH_WEIGHT)
    scorer.index(types.SimpleNamespace(ids=documents, vocab=vocabulary), show_progress=False)
    with publish_sealed(index / FOLDER) as staging:
        scorer.save(staging)


class Bm25Search:
    def __init__(self, index: Location, language: str) -> None:
        self._language = language
        require_whole(index / FOLDER, REMEDY)
        with local_copy(index / FOLDER) as folder:
            self._scorer = bm25s.BM25.load(folder, mmap=True)

    def __call__(self, queries: Sequence[str], k: int, _: Sequence[str] | None) -> list[Ranking]:
        return [self._rank(words, k) for words in split_words(queries, self._language)]

    def ranked_lists(
        self, queries: Sequence[str], k: int, instructions: Sequence[str], _vectors: int
    ) -> list[RankedList]:
        return [
            RankedList(rows.tolist(), scores) for rows, scores in self(queries, k, instructions)
        ]

    def warm_up(self) -> None:
        """Nothing is compiled."""

    def _rank(self, words: list[str], k: int) -> Ranking:
        """A passage that shares no word with the query is no hit."""
        scores = self._scorer.get_scores_from_ids(self._scorer.get_tokens_ids(words))
        rows = np.flatnonzero(scores)
        if len(rows) > k:
            rows = rows[scores[rows] >= np.partition(scores[rows], -k)[-k]]
        rows = rows[np.argsort(-scores[rows], kind="stable")[:k]]
        return rows, scores[rows]


class _Documents:
    """Every passage's word numbers at four bytes each, where lists would take ten times that."""

    def __init__(self) -> None:
        self._words, self._ends = array.array("i"), array.array("q", [0])

    def append(self, words: list[int]) -> None:
        self._words.extend(words)
        self._ends.append(len(self._words))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __iter__(self) -> Iterator[list[int]]:
        return (self._words[start:end].tolist() for start, end in itertools.pairwise(self._ends))
