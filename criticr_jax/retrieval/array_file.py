"""Reads rows of a .npy file without mapping or loading the rest."""

import io
import math

import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import Location
from criticr_jax.data.storage import RangeReader

_MOST_HEADER_BYTES = 4096
# One read gives less than 2 GiB.
_MOST_BYTES_AT_ONCE = 2**30


class ArrayFile:
    def __init__(self, path: Location, remedy: str) -> None:
        try:
            self._file = RangeReader(path)
            header = io.BytesIO(self._file.read([0], [_MOST_HEADER_BYTES])[0])
            np.lib.format.read_magic(header)
            self.shape, by_column, self.dtype = np.lib.format.read_array_header_1_0(header)
            self._first = header.tell()
            self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
            if by_column or self.dtype.kind not in "fi" or not self.shape:
                raise ValueError("it is not an array of numbers stored row by row")
            if self._file.size != (size := self._first + self.shape[0] * self._row_bytes):
                raise ValueError(f"it has {self._file.size} bytes, and should have {size}")
        except FileNotFoundError:
            raise CriticrError(f"{path} is missing. {remedy}") from None
        except (OSError, ValueError) as error:
            raise CriticrError(f"{path} is not a readable .npy file ({error}). {remedy}") from None

    def read(self, start: int, stop: int) -> np.ndarray:
        step = max(1, _MOST_BYTES_AT_ONCE // self._row_bytes)
        starts = np.arange(start, stop, step)
        return self.read_runs(starts, np.minimum(starts + step, stop))

    def read_runs(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The rows of each run, one run after another."""
        edges = ((self._first + rows * self._row_bytes).tolist() for rows in (starts, stops))
        contents = b"".join(self._file.read(*edges))
        return np.frombuffer(contents, self.dtype).reshape(-1, *self.shape[1:])
