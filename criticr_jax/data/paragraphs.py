"""The paragraphs that a benchmark's question carries, and which of them support its answer."""

import hashlib
from collections.abc import Iterator
from typing import Any

from criticr_jax.data.fields import Row, as_list
from criticr_jax.data.formats.schemas import Cells
from criticr_jax.data.passages import Passage, join_title

ROLES = {
    "paragraphs": "paragraphs contexts context",
    "supporting_facts": "supporting_facts",
    "metadata": "metadata",
}
_PREFIX = "paragraph:"


def is_paragraph_id(passage_id: str) -> bool:
    return passage_id.startswith(_PREFIX)


def metadata_of(cells: Cells) -> Row:
    return metadata if isinstance(metadata := cells.get("metadata"), dict) else {}


def paragraphs_of(cells: Cells) -> list[tuple[Passage, bool]]:
    """Each with whether it is gold. An id follows from the text, so it is alike in every file."""
    metadata = metadata_of(cells)
    facts = cells.get("supporting_facts") or metadata.get("supporting_facts")
    gold_titles = [row[0] for row in _by_row(facts, "title") if isinstance(row, list) and row]
    found = []
    for title, text, is_gold in _each(cells.get("paragraphs") or metadata.get("context")):
        sentences = as_list(text)
        if all(isinstance(part, str) for part in (title, *sentences)) and any(sentences):
            contents = join_title(title, " ".join(sentence.strip() for sentence in sentences))
            digest = hashlib.blake2b(contents.encode(), digest_size=8).hexdigest()
            found.append((Passage(_PREFIX + digest, contents), is_gold or title in gold_titles))
    return found


def _each(context: Any) -> Iterator[tuple[Any, Any, bool]]:
    if isinstance(context, str):
        yield "", context, True
    for row in _by_row(context, "title", "sentences", "content", "paragraph_text", "is_supporting"):
        if isinstance(row, dict):
            yield row.get("title", ""), row.get("paragraph_text"), bool(row.get("is_supporting"))
        elif isinstance(row, list) and len(row) >= 2:
            yield row[0], row[1], row[2:] == [True]


def _by_row(value: Any, *keys: str) -> list[Any]:
    """Hugging Face and TFDS store a list of records as a list for each key."""
    if isinstance(value, dict):
        columns = (as_list(value[key]) for key in keys if key in value)
        return list(map(list, zip(*columns, strict=False)))
    return value if isinstance(value, list) else []
