"""What delimited files and workbooks share: a header among the first rows, and cells under it."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.data.fields import PointZero, Row, is_empty
from criticr_jax.data.formats.schemas import Schema
from criticr_jax.data.rows import Batch, Place

ROWS_ABOVE_HEADER = 50
_ROWS_AT_ONCE = 32


def names_in(cells: Sequence[Any]) -> tuple[str, ...]:
    return tuple("" if cell is None else str(cell).strip() for cell in cells)


def fit_as_header(cells: Sequence[Any], schema: Schema) -> tuple[int, int]:
    """The best row is the header, since a title such as "Questions" may name a column too."""
    names = names_in(cells)
    return (len(found), len(names)) if (found := schema.find(names)) else (0, 0)


def no_header(place: Place, rows: Iterable[Sequence[Any]], schema: Schema) -> CriticrError:
    filled = ([name for name in names_in(cells) if name] for cells in rows)
    widest = max(
        filled, key=lambda names: (all(len(n) < 40 for n in names), len(names)), default=[]
    )
    return CriticrError(
        f"{place.name} has no header in its first {ROWS_ABOVE_HEADER} {place.unit}s. "
        f"Columns found: {name_some(widest)}. Columns accepted: {schema.accepted}."
    )


def table_batches(
    place: Place, rows: Iterator[tuple[int, Sequence[Any] | ValueError]], schema: Schema
) -> Iterator[Batch]:
    """`rows` begins with the header."""
    number, cells = next(rows)
    assert not isinstance(cells, ValueError)
    header = names_in(cells)
    used = [name for names in (schema.find(header) or {}).values() for name in names]
    folded = [name.casefold() for name in header]
    if twice := [name for name in used if folded.count(name.casefold()) > 1]:
        raise CriticrError(
            f"{place.at(number)}: two columns are named {twice[0]}. Rename one; further answers "
            "and negatives take a number, as in answer 2."
        )
    to_row = functools.partial(_to_row, header, folded)
    while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        numbers, raws = zip(*some, strict=True)
        yield Batch(place, numbers, raws, to_row, functools.partial(_plain_columns, header))


def _plain_columns(
    header: tuple[str, ...], rows: Sequence[Any], _: Row, keys: Sequence[str]
) -> list[list[str]]:
    try:
        by_name = dict(zip(header, zip(*rows, strict=True), strict=True))
        columns = [list(map(str.strip, by_name[key])) for key in keys]
    except TypeError:
        raise ValueError from None
    names = {name.casefold() for name in header}
    if any(first.endswith(".0") or first.casefold() in names for first in columns[0]):
        raise ValueError
    return columns


def _to_row(
    header: tuple[str, ...], folded: list[str], cells: Sequence[Any] | ValueError
) -> Row | None:
    if isinstance(cells, ValueError):
        raise cells
    if all(map(is_empty, cells)):
        return None
    # Files that were joined repeat their header.
    if str(cells[0]).strip().casefold() in folded:
        if (names := [name.casefold() for name in names_in(cells)]) == folded:
            return None
        if sorted(names) == sorted(folded):
            raise ValueError(
                "a second header has the columns in another order. Give each file apart"
            )
    if not all(map(is_empty, cells[len(header) :])):
        raise ValueError(
            f"it has {len(cells)} cells, and the header {len(header)}. Put quotes around any text "
            "that holds the separator, and name every column"
        )
    return dict(itertools.zip_longest(header, map(_tidy, cells[: len(header)])))


def _tidy(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    cell = cell.strip()
    return PointZero(cell) if cell.endswith(".0") and cell[:-2].isdecimal() else cell
