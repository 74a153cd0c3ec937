"""Vectors on disk, in files that each appear whole or not at all."""

import concurrent.futures
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import Location
from criticr_jax.data.storage import sizes_in, write_atomically
from criticr_jax.retrieval.array_file import ArrayFile

REMEDY = "Restore it, or repeat the index command, which writes it again."
SHARD_DIRECTORY = "vectors"
HEADER_BYTES = 128
_FILES_AT_ONCE = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class VectorShards:
    folder: Location
    rows: int
    dimensions: int
    shard_rows: int
    storage: str = "float32"

    @classmethod
    def of_index(cls, folder: Location, result: Mapping[str, Any]) -> Self:
        keys = "rows", "dimensions", "shard_rows", "storage"
        return cls(folder=folder, **{key: result[key] for key in keys})

    @property
    def row_bytes(self) -> int:
        return self.dimensions * np.dtype(self.storage).itemsize

    @property
    def bytes(self) -> int:
        return self.rows * self.row_bytes

    def spans(self, start: int = 0, stop: int | None = None) -> list[range]:
        """The corpus rows of each shard that holds any from `start` to `stop`."""
        stop = self.rows if stop is None else min(stop, self.rows)
        starts = range(start - start % self.shard_rows, stop, self.shard_rows)
        return [range(first, min(first + self.shard_rows, self.rows)) for first in starts]

    def missing(self) -> list[range]:
        """A shard of the wrong size counts as missing."""
        sizes = sizes_in(self.folder / SHARD_DIRECTORY)
        return [
            span
            for span in self.spans()
            if sizes.get(self._name(span)) != HEADER_BYTES + len(span) * self.row_bytes
        ]

    def check(self) -> None:
        for span in self.missing():
            self._open(span)

    def write(self, span: range, vectors: np.ndarray) -> None:
        stored = self.convert_to_storage(vectors)
        with write_atomically(self._path(span)) as stream:
            write_header(stream, vectors.shape, self.storage)
            stream.write(stored.view(np.uint8).ravel().data)

    def convert_to_storage(self, vectors: np.ndarray) -> np.ndarray:
        """Returns `vectors` as a C-contiguous array of the storage type, if they fit in it."""
        if max(vectors.max(), -vectors.min()) > np.finfo(self.storage).max:
            raise CriticrError(
                f"This model's vectors are too large for {self.storage}. "
                "Give --storage float32, with a new --out."
            )
        return np.ascontiguousarray(vectors, self.storage)

    def read(self, start: int, stop: int, dtype: str | None = None) -> np.ndarray:
        """Gives [stop - start, dimensions]. Rows past the corpus's end are zero."""
        vectors = np.zeros((stop - start, self.dimensions), dtype or self.storage)

        def fill(span: range) -> None:
            first, end = max(start, span.start), min(stop, span.stop)
            rows = self._open(span).read(first - span.start, end - span.start)
            vectors[first - start : end - start] = rows

        with concurrent.futures.ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            list(pool.map(fill, self.spans(start, stop)))
        return vectors

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Gives float32 [len(rows), dimensions], for ascending rows."""
        vectors = np.empty((len(rows), self.dimensions), np.float32)
        for span in self.spans():
            inside = slice(*rows.searchsorted([span.start, span.stop]))
            if len(starts := rows[inside] - span.start):
                vectors[inside] = self._open(span).read_runs(starts, starts + 1)
        return vectors

    def _open(self, span: range) -> ArrayFile:
        shard = ArrayFile(self._path(span), REMEDY)
        if (shard.shape, shard.dtype) != ((len(span), self.dimensions), self.storage):
            raise CriticrError(f"{self._path(span)} has the wrong shape or type. {REMEDY}")
        return shard

    def _name(self, span: range) -> str:
        return f"{span.start // self.shard_rows:06d}.npy"

    def _path(self, span: range) -> Location:
        return self.folder / SHARD_DIRECTORY / self._name(span)


def write_header(stream: Any, shape: tuple[int, ...], dtype: str) -> None:
    """Begins a .npy file, whose rows can then be written a few at a time."""
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
