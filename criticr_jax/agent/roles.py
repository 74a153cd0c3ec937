"""What the search loop needs from a reasoner, a critic and a stopper."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from criticr_jax.data.retriever import Hit
from criticr_jax.data.trajectories import Probe, Role, Search, Stop, Transcript, Usage, Verdict

Action = Literal["search", "answer"]


class CallFailed(Exception):
    """One call failed, after any retries. Other questions may still succeed."""


class ContextLimit(Exception):
    """A prompt and its output budget do not fit the model's context."""


@dataclasses.dataclass
class Episode:
    """A question in progress. It holds no gold answer, so no role can see one."""

    question: str
    transcript: Transcript
    searches: list[Search] = dataclasses.field(default_factory=list)
    """A search that is still being judged is last, with nothing committed."""
    usage: dict[Role, Usage] = dataclasses.field(default_factory=dict)
    error: str | None = None
    turn_usage: list[Usage] = dataclasses.field(default_factory=list)
    probes: list[Probe] = dataclasses.field(default_factory=list)
    stop: Stop | None = None
    notes: dict[object, Any] = dataclasses.field(default_factory=dict)
    """What a role or a back end keeps about this question, each under its own key."""

    def cost_of(self, role: Role) -> Usage:
        """The counters that a role adds its calls and tokens to."""
        return self.usage.setdefault(role, Usage())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """One reasoner turn."""

    text: str
    thought: str
    action: Action | None
    argument: str = ""
    """The sub-query or the answer."""


@dataclasses.dataclass(frozen=True)
class Trace:
    """A speculative thought on passages that are not yet committed."""

    thought: str
    head_start: str = ""
    """Raw text that the next turn is certain to begin with, if these passages are committed."""


@dataclasses.dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    score: float | None = None


@dataclasses.dataclass(frozen=True)
class PartialAnswer:
    text: str
    confidence: float | None = None


class Reasoner(Protocol):
    protocol: str

    def prompt(self, question: str) -> str:
        """The text that opens the transcript."""
        ...

    def evidence(self, passages: Sequence[Hit]) -> str:
        """The block that shows passages after a search."""
        ...

    async def act(self, episode: Episode, head_start: str = "") -> Step: ...

    async def speculate(self, episode: Episode, passages: Sequence[Hit]) -> Trace: ...


class Prober(Protocol):
    """What a reasoner needs besides, to be probed or stopped early."""

    async def probe(self, episode: Episode, iteration: int) -> PartialAnswer:
        """Answers from the transcript through the thought after so many searches."""
        ...


class Stopper(Protocol):
    reads_probes: bool
    """Whether every thought must be probed before it decides."""

    async def decide(self, episode: Episode, *, has_answer: bool) -> int | None:
        """The iteration to take the answer from, or None to go on.

        It is asked after each thought that follows a search. `has_answer` if that turn answered.
        """
        ...


class Critic(Protocol):
    async def judge(
        self, episode: Episode, query: str, passages: Sequence[Hit], trace: str | None
    ) -> Judgement: ...

    async def refine(
        self, episode: Episode, query: str, instruction: str, reason: str
    ) -> tuple[str, str]:
        """The next query and instruction."""
        ...
