"""Excel workbooks."""

import contextlib
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import openpyxl
import openpyxl.utils.escape

from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.data.fields import Unclear
from criticr_jax.data.formats.schemas import Schema
from criticr_jax.data.formats.tables import (
    ROWS_ABOVE_HEADER,
    fit_as_header,
    no_header,
    table_batches,
)
from criticr_jax.data.locations import Location
from criticr_jax.data.rows import Batch, Place
from criticr_jax.data.unpacking import reading

MAX_UNPACKED_BYTES = 2**30
_MOST_ROWS = 2**20
# These show a number as other digits than it has, or with a currency.
_CHANGES_THE_TEXT = re.compile(r"[%$€£¥]|^00")
_AS_TEXT = "Format the column as text, and type the value again"


def workbook_batches(
    stored: IO[bytes], path: Location, schema: Schema, name: str | None
) -> Iterator[Batch]:
    """Of the sheet with that name, or else of the only visible one with a header."""
    # A damaged workbook raises whatever its XML leads to.
    faults = KeyError, IndexError, ValueError, TypeError, SyntaxError, OverflowError
    with reading(path, *faults), contextlib.closing(_open(stored, path)) as book:
        sheets = [
            sheet
            for sheet in book.worksheets
            if (sheet.title == name if name else sheet.sheet_state == "visible")
        ]
        if not sheets:
            raise CriticrError(
                f"{path} has no sheet {name or 'that is visible'}. After its name and a colon, "
                f"give one of: {name_some(book.sheetnames)}."
            )
        tops = {sheet: list(itertools.islice(_rows(sheet), ROWS_ABOVE_HEADER)) for sheet in sheets}
        fits = {
            sheet: [fit_as_header(cells, schema)[0] for _, cells in rows]
            for sheet, rows in tops.items()
        }
        most = max((fit for own in fits.values() for fit in own), default=0)
        # A lone word on a sheet of notes is no rival to a whole header.
        least = max(1, min(most, 2))
        headers = {
            sheet: own.index(max(own)) + 1 for sheet, own in fits.items() if max([0, *own]) >= least
        }
        if not headers:
            tried = (cells for rows in tops.values() for _, cells in rows)
            raise no_header(Place(str(path), "row"), tried, schema)
        (sheet, header), *others = headers.items()
        if others:
            raise CriticrError(
                f"{path} has several sheets that fit: {name_some(s.title for s in headers)}. "
                f"Name the one to read, as in {path}:{sheet.title}."
            )
        rows = itertools.islice(_rows(sheet), header - 1, None)
        yield from table_batches(Place(f"{path}:{sheet.title}", "row"), rows, schema)


def _open(stored: IO[bytes], path: Location) -> Any:
    if sum(entry.file_size for entry in zipfile.ZipFile(stored).infolist()) > MAX_UNPACKED_BYTES:
        raise CriticrError(f"{path} unpacks to more than the limit of 1 GiB. Save it as CSV.")
    # It warns of styles and extensions that it does not know.
    with warnings.catch_warnings(action="ignore"):
        return openpyxl.load_workbook(stored, read_only=True, data_only=True, keep_links=False)


def _rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    # Some programs state too small a size, which would cut the sheet short.
    sheet.reset_dimensions()
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        if number > _MOST_ROWS:
            raise ValueError(f"a sheet has more than {_MOST_ROWS:,} rows")
        yield number, list(map(_value_of, cells))


def _value_of(cell: Any) -> Any:
    if (value := cell.value) is None:
        return None
    if cell.data_type == "e":
        return Unclear(f"is the error {value}. Mend the cell")
    if cell.is_date:
        return Unclear(f"is a date or time ({value}), whose wording is not stored. {_AS_TEXT}")
    if cell.data_type == "b":
        return str(value).upper()
    if cell.data_type == "n" and _CHANGES_THE_TEXT.search(cell.number_format):
        return Unclear(f"is {value}, which is shown as {cell.number_format}. {_AS_TEXT}")
    return openpyxl.utils.escape.unescape(value) if isinstance(value, str) else value
