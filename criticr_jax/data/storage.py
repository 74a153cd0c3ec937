"""File operations that hold on a disk and on an object store, which has no append or rename."""

import contextlib
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import fsspec

from criticr_jax.data.locations import Location

PARTIAL = ".partial"
_BLOCK_BYTES = 16 * 2**20


def open_file(path: Location) -> IO[bytes]:
    if isinstance(path, Path):
        return path.open("rb")
    return path.fs.open(path.path, "rb", block_size=_BLOCK_BYTES)


def sizes_in(folder: Location) -> dict[str, int]:
    """The size in bytes of each entry, by name; none if the folder does not exist."""
    store, where = _store_of(folder)
    try:
        entries = store.ls(where, detail=True)
    except FileNotFoundError:
        return {}
    # An object store lists a folder's own placeholder too.
    names = ((entry["name"].rstrip("/"), entry["size"]) for entry in entries)
    return {name.rpartition("/")[2]: size for name, size in names if name != where}


def sizes_under(folder: Location) -> dict[str, int]:
    """The size of each file at any depth, by its path from the folder."""
    store, where = _store_of(folder)
    files = store.find(where, detail=True).items()
    return {
        name.removeprefix(f"{where}/"): entry["size"]
        for name, entry in files
        if name.startswith(f"{where}/") and not name.endswith("/")
    }


def remove(path: Location) -> None:
    """Removes a file or a folder, if it is there."""
    if not isinstance(path, Path):
        for name in path.fs.find(path.path):
            with contextlib.suppress(FileNotFoundError):
                path.fs.rm_file(name)
    elif path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def naming(path: Location) -> Iterator[None]:
    """The error for a full disk does not say which file met it."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


@contextlib.contextmanager
def write_atomically(path: Location, *, shared: bool = False) -> Iterator[IO[bytes]]:
    """The file appears whole or not at all. If `shared`, others may write it at the same time."""
    if not isinstance(path, Path):
        upload = path.fs.open(path.path, "wb", autocommit=False, block_size=_BLOCK_BYTES)
        # An upload that is never committed leaves no object.
        with upload:
            yield upload
        upload.commit()
        return
    # A fixed name is written over by the next try, so a killed writer wastes no space.
    partial = path.with_name(path.name + shared * f".{uuid.uuid4().hex}" + PARTIAL)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with naming(path), partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def publish(folder: Location, *, last: str = "") -> Iterator[Path]:
    """Gives an empty local folder, whose files then move into `folder`.

    The file named `last` goes last, so that its presence shows that the rest is whole.
    """
    staging = folder / PARTIAL if isinstance(folder, Path) else Path(tempfile.mkdtemp())
    remove(staging)
    staging.mkdir(parents=True)
    try:
        with naming(folder):
            yield staging
        files = [path for path in staging.rglob("*") if path.is_file()]
        for source in sorted(files, key=lambda path: path == staging / last):
            target = folder / source.relative_to(staging).as_posix()
            if isinstance(target, Path):
                target.parent.mkdir(parents=True, exist_ok=True)
                with source.open("rb") as stream:
                    os.fsync(stream.fileno())
                source.replace(target)
            else:
                target.fs.put_file(str(source), target.path)
    finally:
        remove(staging)


@contextlib.contextmanager
def local_copy(folder: Location) -> Iterator[Path]:
    """For libraries that read local files alone. A local folder is given as it is."""
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for name in sizes_under(folder):
            # An object's name is anyone's text.
            if ".." not in (parts := name.split("/")):
                target = Path(scratch, *parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                with naming(target):
                    folder.fs.get_file(f"{folder.path}/{name}", str(target))
        yield Path(scratch)


class RangeReader:
    """Reads parts of a file. Unlike a memory map, it adds nothing to the process's memory."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self.size = path.stat().st_size
        if isinstance(path, Path):
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    def read(self, starts: Sequence[int], stops: Sequence[int]) -> list[bytes]:
        path = self.path
        if isinstance(path, Path):
            ranges = zip(starts, stops, strict=True)
            return [os.pread(self._descriptor, stop - start, start) for start, stop in ranges]
        names = [path.path] * len(starts)
        parts = path.fs.cat_ranges(names, list(starts), list(stops))
        for part in parts:
            if isinstance(part, Exception):
                raise part
        return parts


def _store_of(path: Location) -> tuple[Any, str]:
    if isinstance(path, Path):
        return fsspec.filesystem("file"), str(path.absolute())
    return path.fs, path.path
