"""The base of every frozen config."""

import codecs
import difflib
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import Location

Item = TypeVar("Item")
OneOrMore = Annotated[
    list[Item],
    pydantic.BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
    pydantic.Field(min_length=1),
]


class Settings(pydantic.BaseModel):
    """Fields are flags and YAML keys; the text under each is its help."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise CriticrError("\n".join(map(self._explain, error.errors()))) from None

    @classmethod
    def _explain(cls, fault: Any) -> str:
        cause = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            return cause
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, cls.model_fields, n=1)
            remedy = f"Did you mean {close[0]}?" if close else "--help lists the settings."
            return f"Unknown setting {name}. {remedy}"
        if fault["type"] == "missing":
            flag, about = name.replace("_", "-"), cls.model_fields[name].description
            return f"The setting {name} is required: give --{flag}. {about}"
        return f"Bad value for {name}: {cause}. {cls.model_fields[name].description}"

    @classmethod
    def taken_from(cls, other: "Settings", **overrides: Any) -> Self:
        """Builds this config from the fields that it shares with a wider one."""
        shared = {name: value for name, value in other if name in cls.model_fields}
        return cls(**(shared | overrides))


class ClusterSettings(Settings):
    """Which processes work together. SLURM and TPU pods are recognised without these."""

    coordinator: str | None = pydantic.Field(default=None, pattern=r"^\S+:\d{1,5}$")
    """HOST:PORT at which process 0 listens for the others."""
    process_count: pydantic.PositiveInt | None = None
    """How many processes run this command. 1 works alone, even under SLURM or on a TPU pod."""
    process_index: pydantic.NonNegativeInt | None = None
    """Which of them this one is, from 0."""

    @pydantic.model_validator(mode="after")
    def _names_a_process(self) -> Self:
        count, index = self.process_count, self.process_index
        if count != 1 and len({value is None for value in (self.coordinator, count, index)}) > 1:
            raise ValueError("Give --coordinator, --process-count and --process-index together.")
        if (index or 0) >= (count or 1):
            raise ValueError(f"process_index counts from 0, so it must be below {count}.")
        return self


class ReadSettings(Settings):
    """How input files are read."""

    skip_bad_lines: bool = False
    """Count and skip input lines that cannot be read, instead of stopping at the first."""


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not an encoding that Python knows") from None
    return codecs.lookup(name).name


Encoding = Annotated[str, pydantic.AfterValidator(_text_encoding)]
ColumnRole = Literal[
    "question",
    "answer",
    "question_id",
    "gold_passage_ids",
    "passage_id",
    "title",
    "text",
    "query",
    "positive",
    "negative",
]


class ColumnSettings(ReadSettings):
    columns: dict[
        ColumnRole, OneOrMore[Annotated[str, pydantic.Field(coerce_numbers_to_str=True)]]
    ] = {}
    """Your own names for columns, such as {question: Frage, answer: [A1, A2]}. The keys are
    question, answer, question_id, gold_passage_ids, passage_id, title, text, query, positive and
    negative."""

    @pydantic.field_validator("columns")
    @classmethod
    def _has_one_each(cls, columns: dict[str, list[str]]) -> dict[str, list[str]]:
        for role, names in columns.items():
            if names[1:] and role not in ("answer", "positive", "negative"):
                raise ValueError(f"{role} takes one column")
        return columns


class InputSettings(ColumnSettings):
    encoding: Encoding | None = None
    """Of CSV and TSV files of questions or pairs that are not Unicode, such as cp1252."""


class CorpusFiles(ColumnSettings):
    corpus: OneOrMore[Location]
    """Files of passages, folders of documents, or question files that carry their paragraphs."""
    corpus_encoding: Encoding | None = None
    """Of a corpus's CSV, TSV and text files that are not Unicode, such as cp1252."""
    passage_characters: int = pydantic.Field(default=800, ge=50, le=100_000)
    """The longest passage that a document is cut into."""
