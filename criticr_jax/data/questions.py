"""A question with its answers, and the file that we write them in."""

import dataclasses
from collections.abc import Iterable

import pydantic_core

from criticr_jax.data.fields import Row
from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.locations import Location
from criticr_jax.data.paragraphs import is_paragraph_id
from criticr_jax.data.storage import write_atomically

SYNTHETIC = "synthetic"
"""The data set of questions that a model wrote."""


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Question:
    id: str
    question: str
    golden_answers: tuple[str, ...] = ()
    gold_passage_ids: tuple[str, ...] = ()
    """For evaluation alone; empty where unknown."""
    dataset: str = "questions"

    @property
    def key(self) -> tuple[str, str]:
        # FlashRAG numbers every data set from test_0, so an id alone is not unique.
        return self.dataset, self.id

    def to_row(self) -> Row:
        """What a fingerprint covers. Ids that follow from a file's paragraphs are no part of it."""
        gold = [passage for passage in self.gold_passage_ids if not is_paragraph_id(passage)]
        return {
            "id": self.id,
            "question": self.question,
            "golden_answers": self.golden_answers,
            "metadata": {"dataset": self.dataset, "gold_passage_ids": gold},
        }

    def to_line(self, **metadata: object) -> bytes:
        row = self.to_row()
        row["metadata"] |= {"gold_passage_ids": self.gold_passage_ids, **metadata}
        return pydantic_core.to_json(row) + b"\n"


def write_questions(path: Location, questions: Iterable[Question]) -> None:
    with write_atomically(path) as stream:
        stream.writelines(question.to_line() for question in questions)


def fingerprint_questions(questions: Iterable[Question]) -> str:
    return fingerprint_values(question.to_row() for question in questions)
