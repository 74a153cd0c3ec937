"""Text and Markdown files, cut into passages at the largest boundaries that fit."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from semantic_text_splitter import MarkdownSplitter, TextSplitter

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.formats.delimited import decode_lines
from criticr_jax.data.locations import Location
from criticr_jax.data.rows import Place
from criticr_jax.data.storage import open_file
from criticr_jax.data.unpacking import MAX_LINE_BYTES, format_suffix, lines_of

MARKDOWN = (".md", ".markdown")
SUFFIXES = (".txt", ".text", ".rst", *MARKDOWN)
_FRONT_MATTER = re.compile(r"\A---\n[\w-]+:.{0,20000}?\n---\n", re.DOTALL)
_EMBEDDED_FILE = re.compile(r"data:[\w/+.-]{1,80};base64,[\w+/=]++")
_ONLY_HEADINGS = re.compile(r"(?:#{1,6} [^\n]*+\n*+)++")
# The splitter's time grows with the square of what it is given.
_WINDOW = 2**15
_HEADING = re.compile(r"\A\s*# +(.+)")
_MOST_TITLE_CHARACTERS = 200


def has_document_name(path: Location) -> bool:
    return format_suffix(path) in SUFFIXES


def cut_document(
    path: Location, name: str, characters: int, encoding: str | None
) -> Iterator[tuple[str, str, str]]:
    """Each passage's id, title and text. The title is the opening heading, or the file's name."""
    # A name from a Windows archive may not be UTF-8.
    name = name.encode(errors="backslashreplace").decode()
    text, title = _read(path, encoding), PurePosixPath(name).stem
    if is_markdown := format_suffix(path) in MARKDOWN:
        text = _EMBEDDED_FILE.sub("", _FRONT_MATTER.sub("", text))
        if (heading := _HEADING.match(text)) and text[heading.end() :].strip():
            title, text = heading[1].strip(" #"), text[heading.end() :]
    splitter = (MarkdownSplitter if is_markdown else TextSplitter)(characters)
    windows = _windows(text, max(_WINDOW, 4 * characters))
    chunks = (chunk for window in windows for chunk in splitter.chunks(window))
    # A run file's columns are parted by spaces.
    stem = re.sub(r"[\s%]", lambda found: f"%{ord(found[0]):02X}", name)
    for number, chunk in enumerate(
        _under_headings(chunks, characters) if is_markdown else chunks, 1
    ):
        yield f"{stem}#{number}", title[:_MOST_TITLE_CHARACTERS], chunk


def _windows(text: str, size: int) -> Iterator[str]:
    start = 0
    while len(text) - start > size:
        ends = (text.rfind(gap, start + size // 2, start + size) for gap in ("\n\n", "\n", " "))
        end = next((end for end in ends if end > 0), start + size)
        yield text[start:end]
        start = end
    yield text[start:]


def _under_headings(chunks: Iterator[str], characters: int) -> Iterator[str]:
    """The heading of a long section is cut off by itself, and belongs with what follows."""
    waiting = ""
    for chunk in chunks:
        if len(waiting + chunk) < characters // 2 and _ONLY_HEADINGS.fullmatch(chunk):
            waiting += f"{chunk}\n\n"
        else:
            yield waiting + chunk
            waiting = ""
    if waiting:
        yield waiting.rstrip()


def _read(path: Location, encoding: str | None) -> str:
    lines, size = [], 0
    with open_file(path) as stored:
        stream = lines_of(stored, path, encoding)
        for line in decode_lines(stream, Place(str(path)), "--corpus-encoding"):
            if (size := size + len(line)) > MAX_LINE_BYTES:
                raise CriticrError(
                    f"{path} is longer than a document's limit of {MAX_LINE_BYTES // 2**20} MiB. "
                    "Split it into several files."
                )
            lines.append(line.rstrip())
    return "\n".join(lines) + "\n"
