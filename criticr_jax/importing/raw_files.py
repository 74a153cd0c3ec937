"""Raw transcripts, as JSON lines or one after another in a text file."""

import codecs
import re
from collections.abc import Iterable, Iterator

import pydantic
from pydantic import AliasChoices, Field

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fields import Row
from criticr_jax.data.locations import Location
from criticr_jax.data.unpacking import MAX_LINE_BYTES
from criticr_jax.evaluation.answers import normalize
from criticr_jax.importing.prompts import CHAT_MARK, prompt_length, split_prompt
from criticr_jax.importing.runs import Answers, Filled, Run, Text
from criticr_jax.importing.transcripts import read_transcript, without_label

TEXT_KEYS = ("output", "response", "transcript")
_ANSWER_KEYS = ("golden_answers", "ground_truths", "answers", "answer")
_CHAT_MARK = CHAT_MARK.encode()
# A label, or as much of the instructions as is sure to come before the question.
_OPENING = re.compile(rb"<\|im_start\|>\w*|.{0,30}?(?:Question|User):|.{1,30}")


class _Line(pydantic.BaseModel):
    question: Filled
    output: str = Field(validation_alias=AliasChoices(*TEXT_KEYS))
    prompt: object = None
    id: Text | None = None
    dataset: Text | None = Field(None, validation_alias=AliasChoices("dataset", "data_source"))
    golden_answers: Answers = Field([], validation_alias=AliasChoices(*_ANSWER_KEYS))
    prediction: Text | None = None
    source_correct: bool | None = None


def read_transcript_line(row: Row, protocol: str | None) -> Run:
    line = _Line.model_validate(row)
    given = line.prompt if isinstance(line.prompt, str) else ""
    repeats_prompt = given and line.output.startswith(given)
    end = len(given) if repeats_prompt else prompt_length(line.output, line.question)
    run = read_transcript(line.question, line.output[:end] or given, line.output[end:], protocol)
    run.id, run.dataset = line.id or "", line.dataset or ""
    run.golden_answers, run.correct = line.golden_answers, line.source_correct
    if line.prediction is not None:
        recorded = without_label(line.prediction).strip()
        run.answer_differs = normalize(recorded) != normalize(run.answer or "")
        # FireAct records predictions normalised, so an answer like "The The" is empty there.
        if recorded or run.answer:
            run.answer, run.end_reason = recorded, "answer"
    return run


def read_plain_transcript(stored: bytes, protocol: str | None) -> Run:
    try:
        text = re.sub(r"\r\n?", "\n", stored.decode())
    except UnicodeDecodeError:
        raise ValueError("the text from here on is not UTF-8. Save the file as UTF-8") from None
    return read_transcript(*split_prompt(text), protocol)


def split_plain_text(lines: Iterable[bytes], path: Location) -> Iterator[tuple[int, bytes]]:
    """Each run and its first line. A run begins wherever a line begins as the first run did."""
    opening, first, run = b"", 0, bytearray()
    split = (line for stored in lines for line in stored.splitlines(keepends=True))
    for number, line in enumerate(split, start=1):
        line = line.removeprefix(codecs.BOM_UTF8)
        if not opening and not line.strip():
            continue
        if not opening or (line.startswith(_CHAT_MARK) and not opening.startswith(_CHAT_MARK)):
            found = _OPENING.match(line.rstrip())
            opening, first = found[0] if found else line, first or number
        elif line.startswith(opening):
            yield first, bytes(run)
            first, run = number, bytearray()
        run += line
        if len(run) > MAX_LINE_BYTES:
            raise CriticrError(
                f"{path}, line {first}: no second transcript begins within "
                f"{MAX_LINE_BYTES // 2**20} MiB. Write JSON Lines of question and output."
            )
    if run:
        yield first, bytes(run)
