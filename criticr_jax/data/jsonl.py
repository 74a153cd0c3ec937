"""Reads JSON Lines files, naming the file and true line of every fault."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import msgspec
import pydantic_core

from criticr_jax.data.fields import Row
from criticr_jax.data.locations import Location, require_file
from criticr_jax.data.rows import Batch, Parsed, Place, numbered, parse_batches
from criticr_jax.data.storage import open_file
from criticr_jax.data.unpacking import line_blocks


def json_line_batches(stored: IO[bytes], path: Location) -> Iterator[Batch]:
    for numbers, lines in line_blocks(stored, path):
        yield Batch(Place(str(path)), numbers, lines, _to_row, _plain_columns)


def read_records[Record](
    path: Location, parse: Callable[[Row], Record], *, skip_bad_lines: bool = False
) -> Iterator[Parsed[Record]]:
    """`parse` rejects a row by raising ValueError."""
    require_file(path)
    with open_file(path) as stored:
        batches = json_line_batches(stored, path)
        yield from parse_batches(
            batches, lambda row, _: [parse(row)], skip_bad_lines=skip_bad_lines
        )


def parse_lines(
    lines: Iterable[bytes], path: Location, *, skip_bad_lines: bool
) -> Iterator[tuple[int, Row]]:
    """Takes no line before the last one's row has been used."""
    place = Place(str(path))
    batches = (Batch(place, [n], [line], _to_row) for n, line in enumerate(lines, start=1))
    return numbered(parse_batches(batches, lambda row, _: [row], skip_bad_lines=skip_bad_lines))


def _to_row(line: bytes) -> Row | None:
    remedy = "Write one JSON object per line, end the name in .json, or pass --skip-bad-lines"
    try:
        if not (text := line.decode("utf-8-sig").strip()):
            return None
        row = pydantic_core.from_json(text, cache_strings="keys")
    except UnicodeDecodeError:
        raise ValueError("the text is not UTF-8. Save the file as UTF-8") from None
    except ValueError as error:
        cause = str(error).replace("line 1 ", "")
        raise ValueError(f"not valid JSON ({cause}). {remedy}") from None
    if not isinstance(row, dict):
        raise ValueError(f"found a JSON {type(row).__name__}, not an object. {remedy}")
    return row


def _plain_columns(lines: Sequence[bytes], like: Row, keys: Sequence[str]) -> list[list[str]]:
    kinds: Any = tuple(
        (key, type(value) if key in keys else msgspec.Raw) for key, value in like.items()
    )
    try:
        rows = _decoder(kinds).decode_lines(b"".join(lines))
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError from error
    if len(rows) != len(lines):
        raise ValueError
    getters = (operator.attrgetter(f"_{list(like).index(key)}") for key in keys)
    columns = (list(map(getter, rows)) for getter in getters)
    return [column if type(column[0]) is str else list(map(str, column)) for column in columns]


@functools.lru_cache(16)
def _decoder(kinds: tuple[tuple[str, type], ...]) -> msgspec.json.Decoder[Any]:
    if not {kind for _, kind in kinds} <= {str, int, msgspec.Raw}:
        raise ValueError
    fields = [(f"_{place}", kind) for place, (_, kind) in enumerate(kinds)]
    names = {f"_{place}": key for place, (key, _) in enumerate(kinds)}
    row = msgspec.defstruct("Row", fields, rename=names, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(row)
