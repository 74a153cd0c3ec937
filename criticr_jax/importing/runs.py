"""What each reader makes of one record: a run, or the reason that it holds none."""

import dataclasses
from typing import Annotated, Literal

import pydantic

from criticr_jax.data.fields import as_list, as_text
from criticr_jax.data.trajectories import EndReason, Layout, Search, Transcript

Reason = Literal[
    "bad_line",
    "no_question",
    "several_runs",
    "unknown_protocol",
    "other_protocol",
    "unclosed_results",
    "results_without_search",
    "search_without_results",
    "no_positive",
]


class Unusable(Exception):
    """This record cannot be imported, though the rest of its file may."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


@dataclasses.dataclass(kw_only=True)
class Run:
    """A trajectory that has no unique id yet."""

    layout: Layout
    protocol: str
    question: str
    answer: str | None
    end_reason: EndReason
    searches: list[Search]
    transcript: Transcript = dataclasses.field(default_factory=Transcript)
    golden_answers: list[str] = dataclasses.field(default_factory=list)
    id: str = ""
    dataset: str = ""
    position: int | None = None
    """The question's row in its data set, which stands in for an id."""
    sample: int = 0
    correct: bool | None = None
    """The source's own verdict."""
    answer_differs: bool = False
    """Whether the recorded answer is another than the one in the text."""


def _trimmed(value: object) -> str:
    return as_text(value, "the value").strip()


def _filled(value: object) -> str:
    if not (text := _trimmed(value)):
        raise ValueError("the value is empty")
    return text


Text = Annotated[str, pydantic.BeforeValidator(_trimmed)]
"""Trimmed. Ids and answers may have been saved as numbers."""
Filled = Annotated[str, pydantic.BeforeValidator(_filled)]
Answers = Annotated[
    list[str],
    pydantic.BeforeValidator(lambda given: list(filter(None, map(_trimmed, as_list(given))))),
]
