"""Tells the layout of each file and line from its contents, and streams its runs."""

import codecs
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import pydantic

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fields import Row, unknown_schema
from criticr_jax.data.jsonl import parse_lines
from criticr_jax.data.locations import Location
from criticr_jax.data.storage import open_file
from criticr_jax.data.unpacking import lines_of
from criticr_jax.importing import critic_r_files, raw_files
from criticr_jax.importing.runs import Run, Unusable
from criticr_jax.importing.settings import ConvertConfig

_ACCEPTED = (
    "question with output (or response, transcript); question with execution_trace; "
    "query with positive_documents"
)
_Readers = Iterator[tuple[int, Callable[[], Run]]]


def read_runs(path: Location, config: ConvertConfig) -> Iterator[tuple[int, Run | Unusable]]:
    """Every record with its first line, as a run or as the reason for skipping it."""
    with open_file(path) as stored:
        for line, read in _readers(lines_of(stored, path), path, config):
            try:
                yield line, read()
            except Unusable as unusable:
                yield line, unusable
            except ValueError as error:
                if not config.skip_bad_lines:
                    raise CriticrError(f"{path}, line {line}: {_explain(error)}.") from None
                yield line, Unusable("bad_line", _explain(error))


def _readers(lines: Iterator[bytes], path: Location, config: ConvertConfig) -> _Readers:
    head = []
    for line in lines:
        head.append(line)
        if not _is_blank(line):
            break
    start = b"".join(head).removeprefix(codecs.BOM_UTF8).lstrip()
    lines = itertools.chain(head, lines)
    # The name settles it for a JSON Lines file whose first line is the broken one.
    if start.startswith((b"{", b"[")) or (".jsonl" in path.name and not start.startswith(b"<|")):
        return _json_readers(lines, path, config)
    return (
        (line, functools.partial(raw_files.read_plain_transcript, text, config.protocol))
        for line, text in raw_files.split_plain_text(lines, path)
    )


def _json_readers(lines: Iterable[bytes], path: Location, config: ConvertConfig) -> _Readers:
    # `parse_lines` only logs the lines that it skips: they are those that it took and kept.
    taken: list[int] = []

    def noting() -> Iterator[bytes]:
        for number, line in enumerate(lines, start=1):
            if not _is_blank(line):
                taken.append(number)
            yield line

    for number, row in parse_lines(noting(), path, skip_bad_lines=config.skip_bad_lines):
        yield from ((bad, _not_json) for bad in taken[:-1])
        taken.clear()
        yield number, functools.partial(_read_row, row, config.protocol)
    yield from ((bad, _not_json) for bad in taken)


def _is_blank(line: bytes) -> bool:
    return not line.removeprefix(codecs.BOM_UTF8).strip()


def _not_json() -> Run:
    raise Unusable("bad_line", "not one complete JSON object in UTF-8")


def _read_row(row: Row, protocol: str | None) -> Run:
    if "format_version" in row and "searches" in row:
        raise ValueError("this is a trajectory already. Give the file to mine or eval as it is")
    if "execution_trace" in row:
        return critic_r_files.read_trajectory_line(row)
    if "positive_documents" in row:
        return critic_r_files.read_training_line(row)
    if "question" in row and any(key in row for key in raw_files.TEXT_KEYS):
        return raw_files.read_transcript_line(row, protocol)
    raise unknown_schema(row, _ACCEPTED)


def _explain(error: ValueError) -> str:
    if not isinstance(error, pydantic.ValidationError):
        return str(error)
    fault = error.errors()[0]
    field, cause = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
    return f"{field}: {cause:.200}. Mend the line, or pass --skip-bad-lines"
