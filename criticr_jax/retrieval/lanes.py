"""Joins many clients' queries into shared searches, so that none waits long for another's."""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import pydantic_core

from criticr_jax.data.batching import Batcher
from criticr_jax.data.retriever import Hit, Retriever
from criticr_jax.retrieval.protocol import MOST_HITS
from criticr_jax.retrieval.scann_tuning import TUNED_DEPTHS

LANE_DEPTHS = (*TUNED_DEPTHS, 1000, MOST_HITS)
"""A k joins the next of these. ScaNN's tuning is one within a lane, so sharing changes no hit."""
BATCH_COST = 512
"""In short queries with few hits."""
# One search's Python and waiting overlap the other's arithmetic.
_THREADS = 2
_HITS_PER_COST, _CHARACTERS_PER_COST = 32, 256


@dataclasses.dataclass(slots=True)
class _Piece:
    """Some of one request's queries."""

    instruction: str
    k: int
    with_scores: bool
    queries: list[str] = dataclasses.field(default_factory=list)
    cost: int = 0


class Lane:
    """Searches of like depth, in threads of their own."""

    def __init__(self, retriever: Retriever, batch_size: int) -> None:
        def cost(piece: _Piece) -> float:
            return max(piece.cost / BATCH_COST, len(piece.queries) / batch_size)

        self._retriever, self.searches = retriever, 0
        self._executor = concurrent.futures.ThreadPoolExecutor(_THREADS)
        self._batched = Batcher(
            self._answer, self._executor, cost=cost, most_cost=1, threads=_THREADS
        )

    async def search(
        self, queries: Sequence[str], k: int, instruction: str, with_scores: bool
    ) -> list[bytes]:
        """Runs of JSON lists of hits, to be joined with commas."""
        parts = []
        # One at a time, so that other clients get in between the pieces of a large request.
        for piece in _split(queries, k, instruction, with_scores):
            if isinstance(part := await self._batched(piece), Exception):
                raise part
            parts.append(part)
        return parts

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _answer(self, pieces: list[_Piece]) -> list[bytes | Exception]:
        queries = [query for piece in pieces for query in piece.queries]
        instructions = [piece.instruction for piece in pieces for _ in piece.queries]
        self.searches += 1
        try:
            depth = max(piece.k for piece in pieces)
            found = iter(self._retriever.search(queries, depth, instructions))
        except Exception as error:
            if len(pieces) == 1:
                return [error]
            # Halving finds the client at fault, and answers the rest.
            middle = len(pieces) // 2
            return self._answer(pieces[:middle]) + self._answer(pieces[middle:])
        return [_to_json(piece, [next(found) for _ in piece.queries]) for piece in pieces]


@contextlib.contextmanager
def open_lanes(retriever: Retriever, batch_size: int) -> Iterator[list[Lane]]:
    """One for each of `LANE_DEPTHS`."""
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(contextlib.closing(Lane(retriever, batch_size)))
            for _ in LANE_DEPTHS
        ]


def _split(queries: Sequence[str], k: int, instruction: str, with_scores: bool) -> Iterator[_Piece]:
    piece = _Piece(instruction, k, with_scores)
    for query in queries:
        if piece.cost >= BATCH_COST:
            yield piece
            piece = _Piece(instruction, k, with_scores)
        piece.queries.append(query)
        characters = len(query) + len(instruction)
        piece.cost += 1 + k // _HITS_PER_COST + characters // _CHARACTERS_PER_COST
    if piece.queries:
        yield piece


def _to_json(piece: _Piece, found: list[list[Hit]]) -> bytes:
    def entry(hit: Hit) -> dict[str, object]:
        document: dict[str, object] = {"id": hit.id, "contents": hit.contents}
        return {"document": document, "score": hit.score} if piece.with_scores else document

    return pydantic_core.to_json([list(map(entry, hits[: piece.k])) for hits in found])[1:-1]
