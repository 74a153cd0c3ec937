"""Runs the built-in agent on many retrievers without repeating work that they share."""

import asyncio
import concurrent.futures
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from criticr_jax.agent.builtin import BuiltinReasoner, load_reader
from criticr_jax.agent.loop import SearchLoop
from criticr_jax.agent.settings import AgentSettings
from criticr_jax.data.passages import Passage
from criticr_jax.data.questions import Question
from criticr_jax.data.retriever import Hit, Retriever
from criticr_jax.data.trajectories import Trajectory
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.pair_models import Span
from criticr_jax.models.settings import ComputeSettings

AGENT = {"reasoner": "builtin", "builtin_searches": "two"}
_FIRST_SAMPLE, _CANDIDATES, _RIDGE, _ERRORS_COVERED = 512, 200, 1.0, 0.95


class RememberingReader:
    """Most retrievers show the reader the same passages, so its spans are kept in a file."""

    def __init__(self, path: Path) -> None:
        self._path, self._read = path, load_reader(ComputeSettings())
        rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        self._spans = {tuple(pair): Span(*span) for pair, span in rows}

    def read(self, pairs: Sequence[tuple[str, str]]) -> list[Span]:
        if unread := list(set(pairs) - self._spans.keys()):
            found = dict(zip(unread, self._read(unread), strict=True))
            self._spans |= found
            with self._path.open("a") as lines:
                lines.write("".join(json.dumps(row) + "\n" for row in found.items()))
        return [self._spans[pair] for pair in pairs]


def run_agent(
    questions: Sequence[Question], retriever: Retriever, reader: RememberingReader
) -> list[Trajectory]:
    """With no critic."""
    settings = AgentSettings(**AGENT, critic="none")

    async def run_all() -> list[Trajectory]:
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            reasoner = BuiltinReasoner(settings, reader.read, executor)
            loop = SearchLoop(reasoner, None, retriever, settings.loop, executor)
            return await asyncio.gather(*map(loop.run, questions))

    return asyncio.run(run_all())


class Shortlist:
    """Searches with a trained model, and encodes only the passages that might be hits.

    A linear map of the base model's vectors estimates the others' scores. A passage is encoded
    once its estimate, plus a margin for the estimates' error, would make it a hit.
    """

    def __init__(self, embedder: Embedder, passages: Sequence[Passage], base: np.ndarray) -> None:
        self._embedder, self._passages, self._base = embedder, passages, base
        self._vectors, self._is_encoded = base.copy(), np.zeros(len(base), bool)
        self._errors: list[float] = []
        self.margins = 1
        """More miss fewer hits, and encode more passages."""
        self._encode(np.random.default_rng(0).permutation(len(base))[:_FIRST_SAMPLE])

    def search(
        self, queries: Sequence[str], k: int, instructions: Sequence[str] | None = None
    ) -> list[list[Hit]]:
        asked = self._embedder.embed(queries, "query", instructions)
        self._estimate_the_rest()
        scores = asked @ self._vectors.T
        rows = np.argsort(-scores, axis=1)[:, :_CANDIDATES]
        scores = np.take_along_axis(scores, rows, 1)
        while True:
            margin = self.margins * np.quantile(self._errors or [0], _ERRORS_COVERED)
            best = np.argsort(-(scores + margin * ~self._is_encoded[rows]), axis=1)[:, :k]
            hits = np.take_along_axis(rows, best, 1)
            if (known := self._is_encoded[hits]).all():
                break
            self._encode(np.unique(hits[~known]))
            estimates = np.take_along_axis(scores, best, 1)
            scores = np.einsum("qd,qcd->qc", asked, self._vectors[rows])
            self._errors.extend((np.take_along_axis(scores, best, 1) - estimates)[~known])
        return [
            [Hit(self._passages[row].id, float(s), self._passages[row].contents) for row, s in hit]
            for hit in map(zip, hits, np.take_along_axis(scores, best, 1))
        ]

    def _encode(self, rows: np.ndarray) -> None:
        texts = (self._passages[row].contents for row in rows)
        self._vectors[rows], self._is_encoded[rows] = self._embedder.embed(texts, "passage"), True

    def _estimate_the_rest(self) -> None:
        before, rest = self._base[self._is_encoded], self._base[~self._is_encoded]
        moves = self._vectors[self._is_encoded] - before
        gram = before.T @ before + _RIDGE * np.eye(before.shape[1], dtype=np.float32)
        self._vectors[~self._is_encoded] = rest + rest @ np.linalg.solve(gram, before.T @ moves)
