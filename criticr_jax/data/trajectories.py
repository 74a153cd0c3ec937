"""The trajectory record: what happened while the agent worked on one question."""

from typing import Any, Literal

import pydantic

from criticr_jax.data.folders import FORMAT_VERSION
from criticr_jax.data.retriever import Hit

Role = Literal["reasoner", "trace", "judge", "refiner", "retriever", "probe", "stopper"]
Verdict = Literal["yes", "no", "error"]
EndReason = Literal["answer", "early_stop", "no_action", "search_cap", "context_limit", "error"]
Layout = Literal["transcript", "critic-r-trajectory", "critic-r-training"]


class Usage(pydantic.BaseModel):
    """What one role cost."""

    calls: int = 0
    """Requests sent, retries included."""
    retries: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def plus(self, other: "Usage | None") -> "Usage":
        return Usage(**{name: count + getattr(other, name, 0) for name, count in self})

    def since(self, before: "Usage | None") -> "Usage":
        return Usage(**{name: count - getattr(before, name, 0) for name, count in self})


class Attempt(pydantic.BaseModel):
    """One retrieval, and the critic's view of it."""

    query: str
    instruction: str
    sent_query: str | None = None
    """What the retriever was sent, where a template changed the query."""
    passages: list[Hit]
    passages_cut: bool = False
    """An imported file held only the start of the passages, so `passages` is empty."""
    trace: str | None = None
    """The reasoner's speculative thought on these passages."""
    verdict: Verdict | None = None
    """None where no critic ran."""
    reason: str | None = None
    critic_score: float | None = None
    """Higher is better, from critics that grade."""
    usage: dict[Role, Usage] = {}


class Search(pydantic.BaseModel):
    query: str
    """The reasoner's own sub-query, before any rewrite."""
    attempts: list[Attempt]
    committed: int | None = None
    """The index of the attempt whose passages the reasoner got; None if it got none."""

    @property
    def first_instruction(self) -> str:
        return self.attempts[0].instruction if self.attempts else ""

    @property
    def committed_passages(self) -> list[Hit]:
        return [] if self.committed is None else self.attempts[self.committed].passages


class Turn(pydantic.BaseModel):
    """One reasoner turn, and the evidence block that followed it."""

    text: str
    """Exactly what the reasoner wrote, through its closing action tag."""
    thought: str = ""
    evidence: str = ""


class Transcript(pydantic.BaseModel):
    """The committed text. Turn i holds the action that began search i."""

    prompt: str = ""
    turns: list[Turn] = []

    @property
    def text(self) -> str:
        return self.prompt + "".join(turn.text + turn.evidence for turn in self.turns)


class Probe(pydantic.BaseModel):
    """The answer that the reasoner gives when it is made to answer after a thought."""

    iteration: int
    """Searches before that thought; 0 for the opening one."""
    answer: str | None = None
    confidence: float | None = None
    """The mean log-probability of the answer's tokens. The built-in agent gives its own score."""
    usage: Usage = Usage()
    error: str | None = None


class Stop(pydantic.BaseModel):
    """A stopper's decision."""

    iteration: int
    answer_from: int
    """The iteration whose probe gave the answer; an earlier one after a rollback."""


class Source(pydantic.BaseModel):
    """Where an imported trajectory came from."""

    file: str
    line: int
    layout: Layout
    correct: bool | None = None
    """The file's own verdict on the answer. Mining and evaluation never read it."""


class Trajectory(pydantic.BaseModel):
    format_version: int = FORMAT_VERSION
    id: str
    dataset: str = "questions"
    question: str
    golden_answers: list[str]
    gold_passage_ids: list[str] = []
    """For evaluation alone. The agent and mining never read them."""
    answer: str | None
    end_reason: EndReason
    error: str | None = None
    """The last call that failed, even if the question went on without it."""
    protocol: str
    """`search-r1`, or `builtin` for the built-in agent."""
    usage: dict[Role, Usage] = {}
    transcript: Transcript = Transcript()
    searches: list[Search] = []
    turn_usage: list[Usage] = []
    """The reasoner's cost for each turn."""
    probes: list[Probe] = []
    stop: Stop | None = None
    source: Source | None = None

    @property
    def verdicts(self) -> list[Verdict]:
        attempts = (attempt for search in self.searches for attempt in search.attempts)
        return [attempt.verdict for attempt in attempts if attempt.verdict]

    @property
    def is_probed(self) -> bool:
        """Whether every thought has a probe whose call succeeded."""
        probed = {probe.iteration for probe in self.probes if probe.error is None}
        return len(probed) == len(self.transcript.turns)

    @property
    def key(self) -> tuple[str, str]:
        return self.dataset, self.id

    def to_row(self) -> dict[str, Any]:
        """Without defaults, so that a new field changes no fingerprint."""
        return self.model_dump(exclude_defaults=True)
