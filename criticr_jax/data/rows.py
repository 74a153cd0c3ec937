"""Rows in batches, each row with its number, so that a fault can name its place."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.data.fields import Row

logger = logging.getLogger(__name__)


class Place(NamedTuple):
    name: str
    unit: str = "line"

    def at(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


class Batch(NamedTuple):
    place: Place
    numbers: Sequence[int]
    raws: Sequence[Any]
    to_row: Callable[[Any], Row | None]
    """Gives None for a blank row, and raises ValueError for a bad one."""
    plain_columns: Callable[[Sequence[Any], Row, Sequence[str]], list[list[str]]] | None = None
    """Reads those columns of all rows at once. Raises ValueError unless each row is like that
    one, with text in them."""


class Parsed[Record](NamedTuple):
    place: Place
    numbers: Sequence[int]
    records: Sequence[Record]


def parse_batches[Record](
    batches: Iterable[Batch],
    parse: Callable[[Row, int], Iterable[Record]],
    *,
    skip_bad_lines: bool,
    share: tuple[int, int] = (0, 1),
    parse_at_once: Callable[[Batch], Sequence[Record] | None] = lambda _: None,
) -> Iterator[Parsed[Record]]:
    """`parse` takes a row and its count from 1, and rejects it by raising ValueError.

    With a `share` of (i, n), only every n-th row from the i-th is parsed.
    """
    skipped: dict[Place, list[int]] = {}
    count = 0
    for batch in batches:
        if (records := parse_at_once(batch)) is not None:
            count += len(records)
            yield Parsed(batch.place, batch.numbers, records)
            continue
        numbers, records = [], []
        for number, raw in zip(batch.numbers, batch.raws, strict=True):
            if (number - 1) % share[1] != share[0]:
                continue
            try:
                if (row := batch.to_row(raw)) is None:
                    continue
                found = list(parse(row, count + 1))
            except ValueError as error:
                if not skip_bad_lines:
                    raise CriticrError(f"{batch.place.at(number)}: {error}.") from None
                skipped.setdefault(batch.place, []).append(number)
                found = []
            count += 1
            numbers += [number] * len(found)
            records += found
        yield Parsed(batch.place, numbers, records)
    for (name, unit), bad in skipped.items():
        logger.warning("%s: skipped %d bad %ss (%s).", name, len(bad), unit, name_some(bad))


def numbered[Record](parsed: Iterable[Parsed[Record]]) -> Iterator[tuple[int, Record]]:
    for _, numbers, records in parsed:
        yield from zip(numbers, records, strict=True)
