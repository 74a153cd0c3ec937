"""One iteration of a run, as it could be seen at that moment. Features get nothing else."""

import dataclasses
import math
from typing import Protocol

from criticr_jax.data.trajectories import Probe, Search, Transcript

CHARACTERS_OF_A_SEGMENT, _CHARACTERS_OF_TITLES = 256, 128


class Run(Protocol):
    """A saved trajectory, or a question in progress."""

    question: str
    transcript: Transcript
    searches: list[Search]
    probes: list[Probe]


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Iteration:
    """A search and the thought after it. NaN marks a missing value."""

    number: int
    """From 1."""
    question: str
    opening_thought: str
    previous_thought: str
    thought: str
    previous_query: str
    query: str
    """The reasoner's own, before any rewrite."""
    request: tuple[str, str]
    """The query and instruction that found the committed passages."""
    first_instruction: str
    shown: int
    titles: str
    passage_text: str
    top_score: float
    accepted: float
    rejections: float
    critic_score: float
    answers: tuple[str | None, ...]
    """Of the probes from the opening thought to this one."""
    previous_confidence: float
    confidence: float


def iteration_of(run: Run, number: int) -> Iteration:
    turns, search = run.transcript.turns, run.searches[number - 1]
    attempt = search.attempts[-1 if search.committed is None else search.committed]
    passages = [hit.contents.partition("\n") for hit in search.committed_passages]
    # An imported passage may have no title line.
    titles = " ".join(title for title, newline, _ in passages if newline)
    text = " ".join(text if newline else first for first, newline, text in passages)
    taken = {probe.iteration: probe for probe in run.probes}
    probes = [taken.get(at) or Probe(iteration=at) for at in range(number + 1)]
    is_judged = attempt.verdict in ("yes", "no")
    return Iteration(
        number=number,
        question=run.question,
        opening_thought=turns[0].thought,
        previous_thought=turns[number - 1].thought,
        thought=turns[number].thought,
        previous_query=run.searches[number - 2].query if number > 1 else "",
        query=search.query,
        request=(attempt.sent_query or attempt.query, attempt.instruction),
        first_instruction=search.attempts[0].instruction,
        shown=len(passages),
        titles=titles[:_CHARACTERS_OF_TITLES],
        passage_text=text[:CHARACTERS_OF_A_SEGMENT],
        top_score=search.committed_passages[0].score if passages else math.nan,
        accepted=float(attempt.verdict == "yes") if is_judged else math.nan,
        rejections=sum(a.verdict == "no" for a in search.attempts) if is_judged else math.nan,
        critic_score=_number(attempt.critic_score),
        answers=tuple(probe.answer for probe in probes),
        previous_confidence=_number(probes[-2].confidence),
        confidence=_number(probes[-1].confidence),
    )


def _number(value: float | None) -> float:
    return math.nan if value is None else value
