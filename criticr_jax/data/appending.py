"""Writes a log record by record: to one file on a disk, and in segments on an object store."""

import collections
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from criticr_jax.data.locations import Location
from criticr_jax.data.storage import naming, write_atomically

Append = Callable[[bytes], None]

SECONDS_BETWEEN_WRITES = 10.0
# A segment is written over as it grows to this, since many small objects are slow to read.
_SEGMENT_BYTES = 8 * 2**20


def open_log(path: Location) -> contextlib.AbstractContextManager[Append]:
    """The segments of `name.ext` are `name.TIME.ext`, and hold whole records."""
    return _append_to_file(path) if isinstance(path, Path) else _append_segments(path)


@contextlib.contextmanager
def _append_to_file(path: Path) -> Iterator[Append]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as stream:

        def append(record: bytes) -> None:
            with naming(path):
                while record:
                    record = record[stream.write(record) :]

        yield append


@contextlib.contextmanager
def _append_segments(path: Location) -> Iterator[Append]:
    waiting: collections.deque[bytes] = collections.deque()
    closing = threading.Event()

    def upload() -> None:
        closed, segment, contents = False, path, b""
        while not closed:
            closed = closing.wait(SECONDS_BETWEEN_WRITES)
            if records := [waiting.popleft() for _ in range(len(waiting))]:
                if not contents or len(contents) > _SEGMENT_BYTES:
                    segment = path.with_name(f"{path.stem}.{time.time_ns()}{path.suffix}")
                    contents = b""
                contents += b"".join(records)
                with write_atomically(segment) as stream:
                    stream.write(contents)

    def append(record: bytes) -> None:
        if uploading.done():
            uploading.result()
        waiting.append(record)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        uploading = pool.submit(upload)
        try:
            yield append
        finally:
            closing.set()
    uploading.result()
