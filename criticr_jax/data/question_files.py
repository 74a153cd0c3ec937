"""Reads questions in the layouts that benchmarks and people use."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from criticr_jax.data import paragraphs
from criticr_jax.data.beir import Beir, find_beir, read_grades
from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.data.fields import (
    PointZero,
    Row,
    as_id,
    as_items,
    as_text,
    is_empty,
    unknown_schema,
)
from criticr_jax.data.formats.opening import read_batches
from criticr_jax.data.formats.schemas import Schema
from criticr_jax.data.formats.sources import Source
from criticr_jax.data.locations import Location
from criticr_jax.data.questions import Question
from criticr_jax.data.repeats import refusing_repeats
from criticr_jax.data.rows import Parsed, parse_batches
from criticr_jax.data.settings import InputSettings

MAX_QUESTION_CHARACTERS = 100_000

_ROLES = {
    "question": "question question_text query questions text",
    # Beside a gold column, `answer` is usually a model's.
    "answer": "golden_answers gold_answers gold_answer ground_truths ground_truth answers answer# "
    "possible_answers answers_objects",
    "aliases": "answer_aliases",
    "question_id": "id question_id qid",
    "gold_passage_ids": "gold_passage_ids gold_passage_id",
    **paragraphs.ROLES,
}
_ACCEPTED = "question with golden_answers (or answers, answer), and an id"
# Where TriviaQA, SQuAD and IRCoT keep an answer's wordings.
_WORDINGS = ("value", "aliases", "text", "spans", "number")


def read_questions(
    paths: Sequence[Location], settings: InputSettings | None = None, *, need_answers: bool = True
) -> list[Question]:
    return list(stream_questions(paths, settings, need_answers=need_answers))


def stream_questions(
    paths: Sequence[Location], settings: InputSettings | None = None, *, need_answers: bool = True
) -> Iterator[Question]:
    """A question with no id takes its place in the file; one with no data set, the file's name."""
    options = settings or InputSettings()

    def read() -> Iterator[Parsed[Question]]:
        for path in paths:
            source, is_empty = Source.of(path), True
            if beir := find_beir(source):
                parts = _read_judged(beir, options, need_answers)
            else:
                parts = _read(source, options, need_answers)
            for part in parts:
                is_empty &= not part.records
                yield part
            if is_empty:
                raise CriticrError(f"{path} holds no questions. Give a file that has some.")

    remedy = "Give each question its own id, or give each file a name of its own"
    return refusing_repeats(read, remedy)


def _read(
    source: Source, settings: InputSettings, need_answers: bool
) -> Iterator[Parsed[Question]]:
    required = [["question"], *[["answer", "metadata"]] * need_answers]
    schema = Schema(_ROLES, required, _ACCEPTED, settings.columns)
    return parse_batches(
        read_batches(source, schema, settings.encoding),
        functools.partial(_parse, schema, source.dataset, need_answers),
        skip_bad_lines=settings.skip_bad_lines,
    )


def _read_judged(
    beir: Beir, settings: InputSettings, need_answers: bool
) -> Iterator[Parsed[Question]]:
    """The queries that a split of a BEIR collection judges."""
    grades = read_grades(beir.qrels, settings)
    unknown = set(grades)
    for place, numbers, queries in _read(Source(beir.queries), settings, need_answers=False):
        for number, query in zip(numbers, queries, strict=True):
            if query.id not in grades:
                continue
            if need_answers and not query.golden_answers:
                raise CriticrError(
                    f"{place.at(number)}: the query has no answer, which an agent's run needs. "
                    "Add metadata.answer, or make questions with `criticr questions`."
                )
            unknown.discard(query.id)
            gold = tuple(passage for passage, grade in grades[query.id].items() if grade > 0)
            judged = dataclasses.replace(query, gold_passage_ids=gold, dataset=beir.name)
            yield Parsed(place, [number], [judged])
    if unknown:
        raise CriticrError(
            f"{beir.qrels} judges queries that {beir.queries} lacks: {name_some(sorted(unknown))}. "
            "Restore them, or remove their lines."
        )


def _parse(
    schema: Schema, dataset: str, need_answers: bool, row: Row, count: int
) -> Iterator[Question]:
    cells = schema.cells(row)
    metadata = paragraphs.metadata_of(cells)

    def text_of(value: object, role: str) -> str:
        if is_empty(value):
            return ""
        return as_text(value, cells.name(role), MAX_QUESTION_CHARACTERS).strip()

    if not (question := text_of(cells.get("question"), "question")):
        raise ValueError("the question is empty. Write it, or remove the line")
    if need_answers and "answer" not in cells and "answer" not in metadata:
        raise unknown_schema(row, schema.accepted)
    given = cells.each("answer", "aliases") if "answer" in cells else [metadata.get("answer")]
    of_numbers = cells.name("answer").lower().endswith("s")
    wordings = (found for value in given for found in _wordings(value, of_numbers))
    answers = tuple(filter(None, (text_of(answer, "answer") for answer in wordings)))
    if need_answers and not answers:
        raise ValueError(f"{cells.name('answer')} is empty. Give an answer, or remove the line")
    listed = metadata.get("gold_passage_ids", cells.get("gold_passage_ids"))
    own_id = None if is_empty(cells.get("question_id")) else cells.get("question_id")
    gold_ids = [as_id(id_, "gold_passage_ids") for id_ in as_items(listed, of_numbers=True)]
    carried = (passage.id for passage, is_gold in paragraphs.paragraphs_of(cells) if is_gold)
    yield Question(
        id=as_id(count if own_id is None else own_id, cells.name("question_id")),
        question=question,
        golden_answers=answers,
        gold_passage_ids=tuple(gold_ids or dict.fromkeys(carried)),
        dataset=text_of(metadata.get("dataset"), "dataset") or dataset,
    )


def _wordings(value: Any, of_numbers: bool) -> Iterator[Any]:
    for item in as_items(value, of_numbers=of_numbers):
        if not isinstance(item, dict):
            yield from (item[:-2], item) if isinstance(item, PointZero) else (item,)
            continue
        folded = {key.lower(): inner for key, inner in item.items()}
        found = [wording for key in _WORDINGS for wording in as_items(folded.get(key))]
        yield from {repr(wording): wording for wording in found}.values()
