"""All shards of a corpus in one local .npy file, each written at its own offset.

Until the file is finished, it ends with one byte for each shard, which is 1 once that shard is on
disk. An interrupted run resumes from those, and no vector is copied.
"""

import dataclasses
import os
from pathlib import Path
from typing import override

import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.storage import naming, write_atomically
from criticr_jax.retrieval.shards import HEADER_BYTES, VectorShards, write_header

FILE_NAME = "vectors.npy"


@dataclasses.dataclass(frozen=True, kw_only=True)
class VectorFile(VectorShards):
    """Replaces the shard files while one host encodes. It is not read by shard."""

    @override
    def missing(self) -> list[range]:
        """Also creates the file, if there is none of the expected size."""
        spans = self.spans()
        size = self._file_path.stat().st_size if self._file_path.exists() else 0
        if size == self._data_end:
            return []
        if size != self._data_end + len(spans):
            with write_atomically(self._file_path) as stream:
                write_header(stream, (self.rows, self.dimensions), self.storage)
                stream.truncate(self._data_end + len(spans))
        flags = np.fromfile(self._file_path, np.uint8, offset=self._data_end)
        return [span for span, is_written in zip(spans, flags, strict=True) if not is_written]

    @override
    def write(self, span: range, vectors: np.ndarray) -> None:
        stored = self.convert_to_storage(vectors)
        with naming(self._file_path), self._file_path.open("r+b") as stream:
            stream.seek(HEADER_BYTES + span.start * self.row_bytes)
            stream.write(stored.data)
            stream.flush()
            os.fsync(stream.fileno())
            stream.seek(self._data_end + span.start // self.shard_rows)
            stream.write(b"\1")

    def move_to(self, path: Path) -> None:
        """Finishes the file, whose shards must all be written, and renames it to `path`."""
        if self.missing():
            raise CriticrError(f"Another process has changed {self.folder}. Repeat the command.")
        with self._file_path.open("r+b") as stream:
            stream.truncate(self._data_end)
            os.fsync(stream.fileno())
        self._file_path.replace(path)

    @property
    def _file_path(self) -> Path:
        return Path(str(self.folder), FILE_NAME)

    @property
    def _data_end(self) -> int:
        return HEADER_BYTES + self.bytes
