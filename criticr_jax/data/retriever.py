"""What the search loop, mining, stopping and evaluation need from a retriever."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    import numpy as np

    from criticr_jax.data.words import TermCounts

DEFAULT_INSTRUCTION = "Given a search query, retrieve passages that answer it."
_QUERIES_AT_ONCE, _HITS_AT_ONCE = 1024, 2**17


@dataclasses.dataclass(frozen=True, slots=True)
class Hit:
    id: str
    score: float
    contents: str

    @property
    def name(self) -> str:
        """Other people's retrievers may give no ids."""
        return self.id or self.contents


class Retriever(Protocol):
    def search(
        self, queries: Sequence[str], k: int, instructions: Sequence[str] | None = None
    ) -> list[list[Hit]]:
        """At most k hits for each query, best first. A retriever may ignore instructions."""
        ...


def search_all(
    retriever: Retriever, queries: Sequence[str], k: int, instructions: Sequence[str] | None = None
) -> Iterator[list[Hit]]:
    """A batch at a time, so that the hits of any number of queries fit in memory."""
    step = max(1, min(_QUERIES_AT_ONCE, _HITS_AT_ONCE // k))
    for start in range(0, len(queries), step):
        some = slice(start, start + step)
        yield from retriever.search(queries[some], k, instructions and instructions[some])


@dataclasses.dataclass(frozen=True)
class RankedList:
    """A query's hits without their text, best first."""

    names: Sequence[Hashable]
    scores: "np.ndarray"
    query_vector: "np.ndarray | None" = None
    vectors: "np.ndarray | None" = None
    """Of the first hits; None from a retriever that has none."""


@runtime_checkable
class LocalIndex(Protocol):
    """What an index on hand can tell besides its hits."""

    def ranked_lists(
        self, queries: Sequence[str], k: int, instructions: Sequence[str], vectors: int
    ) -> list[RankedList]:
        """With up to that many passage vectors for each."""
        ...

    def term_counts(self) -> "TermCounts": ...
