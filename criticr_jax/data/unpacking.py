"""From a stored file, which may be compressed or an archive, to its text in UTF-8."""

import contextlib
import io
import json
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import fsspec.compression
import fsspec.utils

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import Location

MAX_LINE_BYTES = 16 * 2**20
_BLOCK_BYTES = 2**18
_GZIP_MAGIC = b"\x1f\x8b"


def format_suffix(path: Location) -> str:
    """`.csv`, for `a.csv`, `a.CSV.gz` and `a.csv.tar.gz`."""
    name = path.name.lower()
    if fsspec.utils.infer_compression(name):
        name = Path(name).stem
    return Path(name.removesuffix(".tgz").removesuffix(".tar")).suffix


def line_blocks(
    stored: IO[bytes], path: Location, encoding: str | None = None
) -> Iterator[tuple[range, list[bytes]]]:
    """Lines with their numbers."""
    first = 1
    for block in text_blocks(stored, path, encoding, whole_lines=True):
        lines = block.splitlines(True) if b"\r" in block else io.BytesIO(block).readlines()
        numbers = range(first, first := first + len(lines))
        if len(block) > MAX_LINE_BYTES and max(map(len, lines)) > MAX_LINE_BYTES:
            raise CriticrError(
                f"{path}, line {numbers[-1]}: longer than the limit of {MAX_LINE_BYTES // 2**20} "
                "MiB. Write one record per line, and split very long texts."
            )
        yield numbers, lines


def lines_of(stored: IO[bytes], path: Location, encoding: str | None = None) -> Iterator[bytes]:
    return (line for _, lines in line_blocks(stored, path, encoding) for line in lines)


def text_blocks(
    stored: IO[bytes], path: Location, encoding: str | None = None, *, whole_lines: bool = False
) -> Iterator[bytes]:
    """A byte-order mark overrides `encoding`. Bytes that mean nothing stay invalid."""
    rest = (MAX_LINE_BYTES + 1) * whole_lines
    with reading(path):
        for stream in unpack(stored, path.name):
            # An object store's own readline takes no limit.
            buffered = io.BufferedReader(stream, 2**16)  # type: ignore[type-var]
            marked = json.detect_encoding(buffered.peek(4)[:4])
            codec = encoding if encoding and marked == "utf-8" else marked
            if codec.startswith("utf-8"):
                while block := buffered.read(_BLOCK_BYTES):
                    yield block + buffered.readline(rest)
            else:
                text = io.TextIOWrapper(buffered, codec, "surrogateescape", newline="")
                while part := text.read(_BLOCK_BYTES):
                    if codec != marked and _is_utf8(part.encode(codec, "surrogateescape")):
                        raise CriticrError(
                            f"{path} is UTF-8, and would be garbled if read as {codec}. Save all "
                            "the files as UTF-8, and name no encoding."
                        )
                    yield (part + text.readline(rest)).encode(errors="surrogatepass")


def _is_utf8(data: bytes) -> bool:
    return not data.isascii() and "\ufffd" not in data.decode(errors="replace")


def unpack(stored: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    # The standard Wikipedia corpus is a tar archive named .jsonl.gz.
    is_archive = _is_tar_archive(stored)
    stored.seek(0)
    if is_archive:
        with tarfile.open(fileobj=stored, mode="r|*") as archive:
            for member in archive:
                if member.isfile() and not Path(member.name).name.startswith("."):
                    yield archive.extractfile(member)  # type: ignore[misc]
    elif (compression := fsspec.utils.infer_compression(name)) == "zip":
        with zipfile.ZipFile(stored) as zipped:
            for entry in zipped.infolist():
                if entry.file_size and not Path(entry.filename).name.startswith("."):
                    yield zipped.open(entry)
    else:
        yield fsspec.compression.compr[compression](stored, mode="r")


def _is_tar_archive(stored: IO[bytes]) -> bool:
    # tarfile.is_tarfile also tries gzip's own bytes as a header, which can match by chance.
    is_gzip = stored.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    stored.seek(0)
    try:
        with tarfile.open(fileobj=stored, mode="r:gz" if is_gzip else "r"):
            return True
    except tarfile.TarError:
        return False


@contextlib.contextmanager
def reading(path: Location, *faults: type[Exception]) -> Iterator[None]:
    faults += OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError
    # zipfile raises the last for a password, or a compression that it lacks.
    faults += tarfile.TarError, zipfile.BadZipFile, RuntimeError
    try:
        yield
    except faults as error:
        raise CriticrError(
            f"{path} cannot be read to its end ({error!s:.200}). Check that its name ends as its "
            "format does, or save or download it again."
        ) from None
