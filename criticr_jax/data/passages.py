"""A passage, and the columns of a row that hold one."""

import msgspec

from criticr_jax.data.fields import Row, as_id, as_text, is_empty
from criticr_jax.data.formats.schemas import Cells, Schema

ROLES = {
    "passage_id": "id docid passage_id pid",
    "text": "contents text passage content paragraph body",
    "title": "title",
}


class Passage(msgspec.Struct, frozen=True, gc=False):
    # The names are the keys of an index's passages.jsonl.
    id: str = msgspec.field(name="id")
    contents: str = msgspec.field(name="contents")
    """The title on the first line, then the text."""


_SCHEMA = Schema(ROLES, [["text"]], "contents, or text and a title", {})


def passage_in(row: Row) -> Passage:
    """Of a retriever's hit or a pair's passage, whose id may be ''."""
    return parse_passage(_SCHEMA.cells(row), "")


def has_title(cells: Cells) -> bool:
    """FlashRAG's `contents` begins with the title already."""
    return "title" in cells and cells.name("text") != "contents"


def join_title(title: str, text: str) -> str:
    return f"{title}\n{text}" if title else text


def parse_passage(cells: Cells, default_id: str) -> Passage:
    def text_of(role: str) -> str:
        return as_text(cells.get(role), cells.name(role))

    title = text_of("title") if has_title(cells) and not is_empty(cells.get("title")) else ""
    id_ = cells.get("passage_id") if "passage_id" in cells else default_id
    return Passage(as_id(id_, cells.name("passage_id")), join_title(title, str(text_of("text"))))
