"""A small agent that needs no LLM: an extractive reader reasons, and a cross-encoder judges."""

import asyncio
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

from criticr_jax.agent.protocols import SEARCH_R1
from criticr_jax.agent.roles import Episode, Judgement, PartialAnswer, Step, Trace
from criticr_jax.agent.settings import BUILTIN, AgentSettings
from criticr_jax.data.batching import Batcher
from criticr_jax.data.retriever import Hit
from criticr_jax.data.trajectories import Role
from criticr_jax.models.pair_models import CrossEncoder, Reader, Span
from criticr_jax.models.settings import ComputeSettings

READER = "distilbert/distilbert-base-cased-distilled-squad"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"

_LEAST_ACCEPTED_LOGIT = 3.0
# The reader finds a confident span in almost any passage, so lower ranks count for less.
_LOGITS_PER_RANK_DOUBLING = 4.0
# So do later searches. This weight and the score that ends a run were chosen for F1 alone.
_LOGITS_PER_SEARCH_DOUBLING, _SURE_SCORE, _MOST_SEARCHES = 6.0, 14.0, 5

Read = Callable[[list[tuple[str, str]]], Sequence[Span]]
"""Gives the best answer to each question from its passage."""


def load_reader(compute_settings: ComputeSettings) -> Read:
    return Reader(READER, compute_settings).read


class BuiltinReasoner:
    """Searches for the question, then for the question with its best span, until it answers."""

    protocol = BUILTIN

    def __init__(
        self, settings: AgentSettings, read: Read, executor: Executor | None = None
    ) -> None:
        self._read = Batcher(read, executor)
        self._weighs_searches = settings.builtin_searches == "until-confident"
        self._most_searches = min(_MOST_SEARCHES, settings.max_searches)

    def prompt(self, question: str) -> str:
        return f"Question: {question}\n"

    def evidence(self, passages: Sequence[Hit]) -> str:
        return SEARCH_R1.list_passages(passages).join(SEARCH_R1.evidence)

    async def act(self, episode: Episode, head_start: str = "") -> Step:
        best = await self._best_span(episode, "reasoner", _committed(episode))
        thought = _describe(best)
        if not self._has_searched_enough(len(episode.searches), best):
            query = f"{episode.question} {best.text}".strip()
            text = f"<think>{thought}</think>\n<search>{query}</search>"
            return Step(text=text, thought=thought, action="search", argument=query)
        text = f"<think>{thought}</think>\n<answer>{best.text}</answer>"
        return Step(
            text=text, thought=thought, action="answer" if best.text else None, argument=best.text
        )

    async def speculate(self, episode: Episode, passages: Sequence[Hit]) -> Trace:
        lists = [*_committed(episode)[:-1], passages]
        return Trace(_describe(await self._best_span(episode, "trace", lists)))

    async def probe(self, episode: Episode, iteration: int) -> PartialAnswer:
        best = await self._best_span(episode, "probe", _committed(episode)[:iteration])
        return PartialAnswer(best.text, best.score)

    def _has_searched_enough(self, searches: int, best: Span) -> bool:
        if not self._weighs_searches:
            return searches >= 2
        return searches >= self._most_searches or best.score >= _SURE_SCORE

    async def _best_span(
        self, episode: Episode, role: Role, lists: Sequence[Sequence[Hit]]
    ) -> Span:
        """From each search's passages. Each is read once, at the cost of the role that asks."""
        usage, spans = episode.cost_of(role), episode.notes.setdefault(self, {})
        usage.calls += 1
        unread = list({hit.contents for hits in lists for hit in hits} - spans.keys())
        found = await asyncio.gather(*(self._read((episode.question, text)) for text in unread))
        spans.update(zip(unread, found, strict=True))
        usage.prompt_tokens += sum(span.tokens for span in found)
        weighed = [
            Span(span.text, span.score - self._discount(search, rank))
            for search, hits in enumerate(lists, start=1)
            for rank, span in enumerate((spans[hit.contents] for hit in hits), start=1)
        ]
        return max(weighed, key=lambda span: span.score, default=Span("", -math.inf))

    def _discount(self, search: int, rank: int) -> float:
        for_search = _LOGITS_PER_SEARCH_DOUBLING * math.log2(search) * self._weighs_searches
        return for_search + _LOGITS_PER_RANK_DOUBLING * math.log2(rank)


class BuiltinCritic:
    """Writes no rewrites: with `skip_rejected`, the same query moves on to the next passages."""

    def __init__(self, compute_settings: ComputeSettings, executor: Executor | None = None) -> None:
        self._score = Batcher(CrossEncoder(CROSS_ENCODER, compute_settings).score, executor)

    async def judge(
        self, episode: Episode, query: str, passages: Sequence[Hit], trace: str | None
    ) -> Judgement:
        usage = episode.cost_of("judge")
        usage.calls += 1
        graded = await asyncio.gather(*(self._score((query, hit.contents)) for hit in passages))
        usage.prompt_tokens += sum(relevance.tokens for relevance in graded)
        score = max(relevance.score for relevance in graded)
        reason = f"Relevance {score:.1f}, where {_LEAST_ACCEPTED_LOGIT:.1f} is needed."
        return Judgement("yes" if score >= _LEAST_ACCEPTED_LOGIT else "no", reason, score)

    async def refine(
        self, episode: Episode, query: str, instruction: str, reason: str
    ) -> tuple[str, str]:
        episode.cost_of("refiner").calls += 1
        return query, instruction


def _committed(episode: Episode) -> list[Sequence[Hit]]:
    return [search.committed_passages for search in episode.searches]


def _describe(span: Span) -> str:
    if not span.text:
        return "I have no answer yet."
    return f"My best answer so far is {span.text} (confidence {span.score:.1f})."
