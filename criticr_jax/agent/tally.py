"""Running totals of a collection, for its progress and its summary."""

import collections
import typing
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from criticr_jax.data.trajectories import Role, Trajectory, Usage


def is_complete(trajectory: Trajectory) -> bool:
    """Whether a mended or roomier server could not have changed it."""
    return trajectory.error is None and trajectory.end_reason != "context_limit"


class Tally:
    def __init__(
        self,
        is_done: Callable[[Trajectory], bool] = is_complete,
        roles: Container[Role] = typing.get_args(Role),
    ) -> None:
        """Only the cost of these roles is counted."""
        self.is_done, self._roles = is_done, roles
        self.questions = self.incomplete = 0
        self._has_confidence: collections.Counter[bool] = collections.Counter()
        self._end_reasons: collections.Counter[str] = collections.Counter()
        self._verdicts: collections.Counter[str] = collections.Counter()
        self._usage: dict[str, collections.Counter[str]] = collections.defaultdict(
            collections.Counter
        )

    def add(self, trajectory: Trajectory) -> None:
        self.questions += 1
        self.incomplete += not self.is_done(trajectory)
        self._end_reasons[trajectory.end_reason] += 1
        self._verdicts.update(trajectory.verdicts)
        self._has_confidence.update(p.confidence is not None for p in trajectory.probes if p.answer)
        self.charge(trajectory.usage)

    def charge(self, usage: Mapping[Role, Usage]) -> None:
        for role, counts in usage.items():
            if role in self._roles:
                self._usage[role].update(vars(counts))

    @property
    def new_tokens(self) -> int:
        return sum(counts["completion_tokens"] for counts in self._usage.values())

    @property
    def acceptance(self) -> float | None:
        judged = self._verdicts["yes"] + self._verdicts["no"]
        return self._verdicts["yes"] / judged if judged else None

    def warnings(self) -> Iterator[str]:
        if self.incomplete:
            yield (
                f"{self.incomplete} questions met a failed call or the context limit. "
                "Repeating the command runs them again."
            )
        if (idle := self._end_reasons["no_action"]) > self.questions / 2:
            yield (
                f"{idle} of {self.questions} questions ended with no search or answer. See one "
                "with `criticr show`; check --protocol, --prompt-template and --reasoner-tokens."
            )
        if (unsure := self._has_confidence[False]) > self._has_confidence[True]:
            yield (
                f"{unsure} of {self._has_confidence.total()} probes' answers came with no usable "
                "log-probabilities, so their confidence is missing."
            )
        if (unread := self._verdicts["error"]) > self._verdicts.total() / 2:
            yield (
                f"{unread} of {self._verdicts.total()} judgements have no verdict. See one with "
                "`criticr show`, and check --critic and --critic-tokens."
            )

    def summary(self) -> dict[str, Any]:
        return {
            "questions": self.questions,
            "incomplete_questions": self.incomplete,
            "end_reasons": dict(self._end_reasons),
            "verdicts": dict(self._verdicts),
            "usage": {role: dict(counts) for role, counts in sorted(self._usage.items())},
        }


def add_summaries(summaries: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Joins the shards' summaries: numbers add up, and lists unite."""
    total: dict[str, Any] = {}
    for name, value in (item for summary in summaries for item in summary.items()):
        if isinstance(value, Mapping):
            total[name] = add_summaries([total.get(name, {}), value])
        elif isinstance(value, list):
            total[name] = sorted({*total.get(name, ()), *value})
        else:
            total[name] = total.get(name, 0) + value
    return total
