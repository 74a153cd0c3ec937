"""A user's plain functions as a retriever and as a critic."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from criticr_jax.agent.roles import Episode, Judgement
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.passages import passage_in
from criticr_jax.data.retriever import Hit

Search = Callable[[str, int], Iterable[Hit | Mapping[str, Any] | str]]
Judge = Callable[[str, str, Sequence[Hit], str | None], bool | Judgement]


class FunctionRetriever:
    def __init__(self, search: Search) -> None:
        if not callable(search):
            raise CriticrError("Give retriever an index's folder or URL, or a function (query, k).")
        self._search = search

    def search(
        self, queries: Sequence[str], k: int, instructions: Sequence[str] | None = None
    ) -> list[list[Hit]]:
        lists = (self._search(query, k) for query in queries)
        return [
            list(map(_as_hit, itertools.islice([found] if isinstance(found, str) else found, k)))
            for found in lists
        ]


class FunctionCritic:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge

    async def judge(
        self, episode: Episode, query: str, passages: Sequence[Hit], trace: str | None
    ) -> Judgement:
        episode.cost_of("judge").calls += 1
        verdict = await asyncio.to_thread(self._judge, episode.question, query, passages, trace)
        if isinstance(verdict, bool | np.bool_):
            return Judgement("yes" if verdict else "no", "")
        if not isinstance(verdict, Judgement):
            raise CriticrError(f"The critic gave {verdict!r:.60}. Return a bool or a Judgement.")
        return verdict

    async def refine(
        self, episode: Episode, query: str, instruction: str, reason: str
    ) -> tuple[str, str]:
        return query, instruction


def _as_hit(found: Any) -> Hit:
    if isinstance(found, Hit):
        return found
    try:
        row = {"contents": found} if isinstance(found, str) else dict(found)
        passage = passage_in(row)
        return Hit(passage.id, float(row.get("score", 0)), passage.contents)
    except (TypeError, ValueError):
        raise CriticrError(
            f"The retriever gave {found!r:.60}. Return texts, or rows with contents or text."
        ) from None
