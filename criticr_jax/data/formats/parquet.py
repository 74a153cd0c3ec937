"""Parquet files, a few rows at a time."""

from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fields import MAX_TEXT_CHARACTERS, Row, is_empty, unknown_schema
from criticr_jax.data.formats.schemas import Schema
from criticr_jax.data.locations import Location
from criticr_jax.data.rows import Batch, Place
from criticr_jax.data.unpacking import reading

_ROWS_AT_ONCE, _BUFFER_BYTES = 1024, 2**20


class _Rows(Sequence[Row]):
    """Made into Python's values only if they are read by row."""

    def __init__(self, columns: pyarrow.RecordBatch, path: Location) -> None:
        self.columns, self._path = columns, path

    def __len__(self) -> int:
        return len(self.columns)

    def __getitem__(self, place: Any) -> Any:
        return self.columns.slice(place, 1).to_pylist()[0]

    def __iter__(self) -> Iterator[Row]:
        # Damaged text shows only now.
        with reading(self._path, pyarrow.ArrowException):
            return iter(self.columns.to_pylist())


def parquet_batches(stored: IO[bytes], path: Location, schema: Schema) -> Iterator[Batch]:
    place, first = Place(str(path), "row"), 1
    with reading(path, pyarrow.ArrowException):
        file = pyarrow.parquet.ParquetFile(stored, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        names = tuple(file.schema_arrow.names)
        if (found := schema.find(names)) is None:
            raise CriticrError(f"{path}: {unknown_schema(dict.fromkeys(names), schema.accepted)}.")
        # Other columns may be large, as embeddings are.
        used = [name for name in names if any(name in keys for keys in found.values())]
        for columns in file.iter_batches(_ROWS_AT_ONCE, columns=used, use_threads=False):
            numbers = range(first, first := first + len(columns))
            yield Batch(place, numbers, _Rows(columns, path), _to_row, _plain_columns)


def _to_row(row: Row) -> Row | None:
    return None if all(map(is_empty, row.values())) else row


def _plain_columns(rows: Any, like: Row, keys: Sequence[str]) -> list[list[str]]:
    columns = [rows.columns[key] for key in keys]
    is_plain = all(type(like[key]) in (str, int) for key in keys)
    if not is_plain or any(c.null_count or c.nbytes > MAX_TEXT_CHARACTERS for c in columns):
        raise ValueError
    return [column.cast("string").to_pylist() for column in columns]
