"""CSV and TSV files. The header shows which separator they use."""

import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import IO

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fields import MAX_TEXT_CHARACTERS
from criticr_jax.data.formats.schemas import Schema
from criticr_jax.data.formats.tables import (
    ROWS_ABOVE_HEADER,
    fit_as_header,
    no_header,
    table_batches,
)
from criticr_jax.data.locations import Location
from criticr_jax.data.rows import Batch, Place
from criticr_jax.data.unpacking import MAX_LINE_BYTES, format_suffix, lines_of

_LONGEST_HEADER = 2**16


def delimited_batches(
    stored: IO[bytes], path: Location, schema: Schema, encoding: str | None, flag: str
) -> Iterator[Batch]:
    """`flag` is the option that sets `encoding`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
    place, separators = Place(str(path)), "\t,;|" if format_suffix(path) == ".tsv" else ",;\t|"
    lines = decode_lines(lines_of(stored, path, encoding), place, flag)
    top = list(_top_of(lines))
    tried = [
        (skipped, separator, _cells_of(line, separator))
        for skipped, line in enumerate(top)
        for separator in separators
    ]
    best = max(tried, key=lambda row: fit_as_header(row[2], schema), default=(0, "", []))
    skipped, separator, header = best
    if not any(fit_as_header(header, schema)):
        raise no_header(place, (cells for *_, cells in tried[: 3 * len(separators)]), schema)
    rows = _split(itertools.chain(top[skipped:], lines), separator, len(header), skipped + 1, place)
    yield from table_batches(place, rows, schema)


def _top_of(lines: Iterator[str]) -> Iterator[str]:
    for line in itertools.islice(lines, ROWS_ABOVE_HEADER):
        yield line
        if len(line) > _LONGEST_HEADER:
            return


def decode_lines(lines: Iterable[bytes], place: Place, flag: str) -> Iterator[str]:
    for number, line in enumerate(lines, start=1):
        try:
            yield line.decode().removeprefix("\ufeff")
        except UnicodeDecodeError:
            raise CriticrError(
                f"{place.at(number)}: the text is not UTF-8. Save the file as UTF-8, or name its "
                f"encoding, such as {flag} cp1252 for Western European Windows."
            ) from None


def _cells_of(line: str, separator: str) -> list[str]:
    with contextlib.suppress(csv.Error):
        return next(_reader([line[:_LONGEST_HEADER]], separator), [])
    return []


def _reader(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)


def _split(
    lines: Iterable[str], separator: str, width: int, first: int, place: Place
) -> Iterator[tuple[int, list[str] | ValueError]]:
    """Each row with the line that it begins on."""
    taken: list[str] = []
    size, remedy = 0, "Put quotes around the whole cell, and double those inside it"

    def counted() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > MAX_LINE_BYTES:
                raise CriticrError(
                    f"{place.at(first)}: the row is longer than the limit of "
                    f"{MAX_LINE_BYTES // 2**20} MiB. Close its quotes, or split its text."
                )
            taken.append(line)
            yield line.replace("\r\n", "\n")

    reader = _reader(counted(), separator)
    while True:
        first, size = first + len(taken), 0
        taken.clear()
        try:
            row: list[str] | ValueError | None = next(reader, None)
        except csv.Error as error:
            row = ValueError(f"its quotes do not pair up ({error}). {remedy}")
        if row is None:
            return
        is_broken = isinstance(row, ValueError)
        # Many TSV files quote nothing, so a text may begin with a quote of its own.
        if (is_broken or taken[1:]) and _are_plain_rows(taken, separator, width):
            yield from ((first + n, line.split("\t")) for n, line in enumerate(taken))
        elif is_broken and taken[1:]:
            # The open quote swallowed further lines, which skipping would lose uncounted.
            raise CriticrError(f"{place.at(first)}: {row}.")
        else:
            yield first, row


def _are_plain_rows(lines: list[str], separator: str, width: int) -> bool:
    return separator == "\t" and width > 1 and all(line.count("\t") == width - 1 for line in lines)
