"""JSON files that hold a list of records, alone or under a key, read a record at a time."""

import codecs
import decimal
import itertools
import json
from collections.abc import Iterator
from typing import IO, Any

import ijson

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fields import MAX_NESTING, Row
from criticr_jax.data.locations import Location
from criticr_jax.data.rows import Batch, Place
from criticr_jax.data.unpacking import MAX_LINE_BYTES, text_blocks

_LIST_KEYS = {"data", "questions", "passages", "documents", "rows"}


def holds_json_lines(start: bytes) -> bool:
    """Many trainers' files are JSON Lines under the name .json."""
    line, _, rest = start.lstrip(codecs.BOM_UTF8 + b" \t\r\n").partition(b"\n")
    try:
        first = json.loads(line)
    except (ValueError, RecursionError):
        return False
    if not isinstance(first, dict):
        return False
    return bool(rest.strip()) or not any(map(_is_the_list, first, first.values()))


def document_batches(stored: IO[bytes], path: Location) -> Iterator[Batch]:
    place, reader = Place(str(path), "record"), _Reader(text_blocks(stored, path))
    records = reader.records()
    for number in itertools.count(1):
        try:
            record = next(records)
        except StopIteration:
            return
        except (ijson.JSONError, ValueError) as error:
            raise CriticrError(
                f"{path}, line {reader.line}, record {number}: {_explain(error)}."
            ) from None
        reader.unfinished_bytes = 0
        yield Batch(place, [number], [record], _to_row)


def _is_the_list(key: str, value: object) -> bool:
    return key.lower() in _LIST_KEYS and isinstance(value, list)


def _to_row(record: Any) -> Row:
    if not isinstance(record, dict):
        raise ValueError(f"found a JSON {type(record).__name__}. Make each record an object")
    return record


def _explain(error: Exception) -> str:
    if type(error) is ValueError:
        return str(error)
    if "UTF8" in str(error) or isinstance(error, UnicodeError):
        return "the text is not UTF-8. Save the file as UTF-8"
    return f"not valid JSON ({' '.join(str(error).split()):.200}). Mend the file there"


class _Reader:
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self.line, self.unfinished_bytes = 1, 0
        self._events = self._parse(blocks)

    def records(self) -> Iterator[Any]:
        for event, value in self._events:
            if event == "start_array":
                yield from self._items(1)
            elif event == "start_map":
                yield from self._object_or_its_list()
            else:
                yield value

    def _object_or_its_list(self) -> Iterator[Any]:
        row, has_list = {}, False
        for key, event, value in self._members():
            if event == "start_array" and _is_the_list(key, []) and "question" not in row:
                if has_list:
                    raise ValueError(f"{key} is a second list. Save each in a file of its own")
                has_list = True
                yield from self._items(2)
            else:
                row[key] = self._value(event, value, 1)
        if not has_list:
            yield row

    def _value(self, event: str, value: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(f"it nests deeper than the limit of {MAX_NESTING}. Flatten it")
        if event == "start_array":
            return list(self._items(depth + 1))
        if event == "start_map":
            return {key: self._value(e, first, depth + 1) for key, e, first in self._members()}
        return float(value) if isinstance(value, decimal.Decimal) else value

    def _items(self, depth: int) -> Iterator[Any]:
        for event, value in self._events:
            if event == "end_array":
                return
            yield self._value(event, value, depth)

    def _members(self) -> Iterator[tuple[str, str, Any]]:
        for event, key in self._events:
            if event == "end_map":
                return
            yield key, *next(self._events)

    def _parse(self, blocks: Iterator[bytes]) -> Iterator[tuple[str, Any]]:
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        first = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
        for block in itertools.chain([first], blocks):
            # A line at a time, so that a fault's line is known.
            for piece in block.splitlines(True):
                self.unfinished_bytes += len(piece)
                if self.unfinished_bytes > MAX_LINE_BYTES:
                    limit = MAX_LINE_BYTES // 2**20
                    raise ValueError(f"it is longer than the limit of {limit} MiB. Split it")
                parser.send(piece)
                yield from events
                events.clear()
                self.line += piece.endswith(b"\n")
        if first.strip():
            parser.close()
            yield from events
