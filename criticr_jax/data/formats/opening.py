"""Chooses the reader for a source, by its name."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

import fsspec.utils

from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.data.formats import catalogs
from criticr_jax.data.formats.delimited import delimited_batches
from criticr_jax.data.formats.json_documents import document_batches, holds_json_lines
from criticr_jax.data.formats.schemas import Schema
from criticr_jax.data.formats.sources import HUB, Source
from criticr_jax.data.jsonl import json_line_batches
from criticr_jax.data.locations import Location, require_file
from criticr_jax.data.rows import Batch
from criticr_jax.data.storage import open_file
from criticr_jax.data.unpacking import format_suffix, reading, text_blocks, unpack

logger = logging.getLogger(__name__)

SHARD_SUFFIXES = (".jsonl", ".parquet")
_WORKBOOKS, _TABLES = (".xlsx", ".xlsm"), (".csv", ".tsv", ".tab")
DATA_SUFFIXES = (*SHARD_SUFFIXES, *_WORKBOOKS, *_TABLES, ".json")
_NOT_READ = dict.fromkeys((".xls", ".ods", ".numbers"), "xlsx or CSV") | dict.fromkeys(
    (".pdf", ".doc", ".docx"), "text"
)


def is_content(name: str) -> bool:
    """Not one of the notes that come with a download."""
    return not name.upper().startswith(("README", "LICENSE", "LICENCE", "NOTICE", "CHANGELOG"))


def is_prepared(source: Source) -> bool:
    return source.catalog is not None or (source.path / "dataset_info.json").is_file()


def read_batches(
    source: Source,
    schema: Schema,
    encoding: str | None,
    flag: str = "--encoding",
    open_stored: Callable[[Location], IO[bytes]] = open_file,
) -> Iterator[Batch]:
    """`flag` is the option that sets `encoding`."""
    path, suffix = source.path, format_suffix(source.path)
    if not source.is_file and is_prepared(source):
        yield from (catalogs.hub_batches if source.catalog == HUB else catalogs.tfds_batches)(
            source
        )
        return
    if source.part and suffix not in _WORKBOOKS:
        raise CriticrError(f"{path} has no sheets or splits. Leave out :{source.part}.")
    if not source.is_file:
        for name in _shards(source):
            yield from read_batches(Source(path / name), schema, encoding, flag, open_stored)
        return
    if suffix in _NOT_READ:
        raise CriticrError(f"{path} cannot be read as it is. Save it as {_NOT_READ[suffix]}.")
    require_file(path)
    with contextlib.ExitStack() as stack:
        is_lines = suffix != ".json" or is_json_lines(path)
        stored = stack.enter_context(open_stored(path))
        if suffix in _WORKBOOKS:
            from criticr_jax.data.formats.workbooks import workbook_batches

            yield from workbook_batches(_seekable(stored, path, stack), path, schema, source.part)
        elif suffix == ".parquet":
            from criticr_jax.data.formats.parquet import parquet_batches

            yield from parquet_batches(_seekable(stored, path, stack), path, schema)
        # Excel saves a table as "Unicode text".
        elif suffix in _TABLES or (suffix == ".txt" and not is_json_lines(path)):
            yield from delimited_batches(stored, path, schema, encoding, flag)
        else:
            yield from (json_line_batches if is_lines else document_batches)(stored, path)


def _shards(source: Source) -> list[str]:
    files = source.files()
    names = [name for name in files if format_suffix(source.path / name) in SHARD_SUFFIXES]
    if not names:
        raise CriticrError(
            f"{source} holds no .jsonl or .parquet files. Give one of its files: "
            f"{name_some(files)}."
        )
    if others := sorted(filter(is_content, set(files) - set(names))):
        logger.warning("%s: only .jsonl and .parquet are read, not %s.", source, name_some(others))
    return names


def is_json_lines(path: Location) -> bool:
    with open_file(path) as stored:
        return holds_json_lines(next(text_blocks(stored, path), b""))


def _seekable(stored: IO[bytes], path: Location, stack: contextlib.ExitStack) -> IO[bytes]:
    # pandas names a Parquet file for the compression inside it.
    is_parquet = stored.read(4) == b"PAR1"
    stored.seek(0)
    if is_parquet or not fsspec.utils.infer_compression(path.name):
        return stored
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with reading(path):
        for stream in unpack(stored, path.name):
            shutil.copyfileobj(stream, copy)
    return copy
