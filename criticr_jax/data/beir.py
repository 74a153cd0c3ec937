"""Finds a test collection in BEIR's layout, and reads its judgements."""

import collections
import re
from typing import NamedTuple

from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.data.fields import Row, as_id
from criticr_jax.data.formats.opening import read_batches
from criticr_jax.data.formats.schemas import Schema
from criticr_jax.data.formats.sources import Source
from criticr_jax.data.locations import Location
from criticr_jax.data.rows import parse_batches
from criticr_jax.data.settings import InputSettings
from criticr_jax.data.storage import sizes_in

Grades = dict[str, int]
"""How relevant each judged passage is to one query, by its id. Above 0 is relevant."""

_COLUMNS = ("query-id", "corpus-id", "score")


class Beir(NamedTuple):
    name: str
    queries: Location
    qrels: Location


def find_beir(source: Source) -> Beir | None:
    """The split is the source's part, or else test."""
    folder = source.path
    if source.catalog or source.is_file or not (folder / "qrels").is_dir():
        return None
    if not (qrels := folder / "qrels" / f"{source.part or 'test'}.tsv").is_file():
        splits = name_some(name.removesuffix(".tsv") for name in sorted(sizes_in(folder / "qrels")))
        raise CriticrError(
            f"{qrels} does not exist. After the folder and a colon, name one of: {splits}."
        )
    return Beir(folder.absolute().name, folder / "queries.jsonl", qrels)


def read_grades(path: Location, settings: InputSettings) -> dict[str, Grades]:
    grades: dict[str, Grades] = collections.defaultdict(dict)
    required = [[name] for name in _COLUMNS]
    schema = Schema({name: name for name in _COLUMNS}, required, ", ".join(_COLUMNS), {})

    def add(row: Row, _: int) -> list[None]:
        cells = schema.cells(row)
        query, passage, grade = (as_id(cells.get(n) or "", n) for n in _COLUMNS)
        if not (query and passage and grade):
            raise ValueError("it is no judgement. Write query-id, corpus-id and score")
        if not re.fullmatch(r"-?\d{1,6}([.,]0*)?", grade):
            raise ValueError(f"the score is {grade!r:.40}. Make it a whole number")
        if grades[query].setdefault(passage, value := int(re.split("[.,]", grade)[0])) != value:
            raise ValueError(f"{passage!r:.60} has two scores for one query. Remove one")
        return []

    batches = read_batches(Source(path), schema, settings.encoding)
    collections.deque(parse_batches(batches, add, skip_bad_lines=settings.skip_bad_lines), 0)
    if not grades:
        raise CriticrError(f"{path} holds no judgements. Give a line for each query and passage.")
    return dict(grades)
