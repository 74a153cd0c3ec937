"""Computes features. Live and in replay, a source sees a run's iterations one by one, in order."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from criticr_jax.evaluation import answers
from criticr_jax.stopping.iterations import Iteration
from criticr_jax.stopping.wording import describe_answer, describe_question


@dataclasses.dataclass
class Memory:
    """What the sources keep of one run's earlier iterations."""

    question_list: Sequence[Hashable] = ()
    lists: list[Sequence[Hashable]] = dataclasses.field(default_factory=list)
    question_vector: Any = None
    thought_vector: Any = None


class Measured(NamedTuple):
    values: dict[str, float]
    tokens: int = 0
    """That an encoder read for them."""
    retrievals: int = 0


Seen = Sequence[tuple[Iteration, Memory]]
"""The latest iteration of each of many runs."""
Source = Callable[[Seen], list[Measured]]


def record_source(seen: Seen) -> list[Measured]:
    def measure(at: Iteration) -> Measured:
        values = {
            "critic_accepted": at.accepted,
            "critic_rejections": at.rejections,
            "critic_score": at.critic_score,
            "iteration": at.number,
            "top_score": at.top_score,
        }
        return Measured(values | describe_question(at))

    return [measure(at) for at, _ in seen]


def probe_source(seen: Seen) -> list[Measured]:
    def measure(at: Iteration) -> Measured:
        *earlier, latest = (answers.normalize(answer or "") for answer in at.answers)
        streak = itertools.takewhile(lambda answer: answer and answer == latest, reversed(earlier))
        values = {
            "prob": at.confidence,
            "diff_prob": at.confidence - at.previous_confidence,
            "probe_agreement": answers.f1(latest, earlier[-1:]) if latest else math.nan,
            "probe_streak": len(list(streak)) if latest else math.nan,
        }
        return Measured(values | describe_answer(at))

    return [measure(at) for at, _ in seen]
