"""Training pairs, and the files of other trainers that hold them."""

import dataclasses
import functools
from collections.abc import Iterator

from criticr_jax.data.fields import Row, as_items, as_text, is_empty
from criticr_jax.data.formats.opening import read_batches
from criticr_jax.data.formats.schemas import Schema
from criticr_jax.data.formats.sources import Source
from criticr_jax.data.locations import Location
from criticr_jax.data.passages import Passage, passage_in
from criticr_jax.data.rows import numbered, parse_batches
from criticr_jax.data.settings import InputSettings

_ROLES = {
    "query": "query anchor question",
    "positive": "pos positive_passages positive# positives positive_ctxs",
    "negative": "neg negative_passages negative# negatives hard_negative_ctxs",
    "instruction": "instruction",
}
_ACCEPTED = (
    "query with pos and neg, or with positive_passages and negative_passages; "
    "anchor with positive and negative"
)


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Pair:
    question: str
    """Pairs of one question stay on one side of the validation split."""
    query: str
    instruction: str = ""
    """Empty for the model's own."""
    positive: Passage
    negatives: tuple[Passage, ...] = ()


def read_pairs(
    path: Location, settings: InputSettings | None = None, share: tuple[int, int] = (0, 1)
) -> list[tuple[int, Pair]]:
    """Each positive of a row makes one pair, given with its place. No id is the id ''."""
    settings = settings or InputSettings()
    schema = Schema(_ROLES, [["query"], ["positive"]], _ACCEPTED, settings.columns)
    batches = read_batches(Source.of(path), schema, settings.encoding)
    parse, skip = functools.partial(_parse_row, schema), settings.skip_bad_lines
    return list(numbered(parse_batches(batches, parse, skip_bad_lines=skip, share=share)))


def _parse_row(schema: Schema, row: Row, _: int) -> Iterator[Pair]:
    cells = schema.cells(row)
    query, instruction = as_text(cells.get("query"), cells.name("query")), cells.get("instruction")
    positives, negatives = (
        tuple(
            _parse_passage(item, cells.name(role))
            for value in cells.each(role)
            for item in (value if isinstance(value, list) else as_items(value))
        )
        for role in ("positive", "negative")
    )
    if is_empty(query):
        raise ValueError(f"{cells.name('query')} is empty. Write it, or remove the line")
    if not positives:
        raise ValueError(
            f"{cells.name('positive')} is empty. Give a positive passage, or remove the line"
        )
    for positive in positives:
        yield Pair(
            question=query,
            query=query,
            instruction="" if is_empty(instruction) else as_text(instruction, "instruction"),
            positive=positive,
            negatives=negatives,
        )


def _parse_passage(value: object, key: str) -> Passage:
    if isinstance(value, dict):
        return passage_in(value)
    return Passage("", str(as_text(value, key)))
