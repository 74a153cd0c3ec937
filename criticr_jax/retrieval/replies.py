"""Reads any /retrieve server's reply: strict about its shape, and tolerant of its documents."""

import contextlib
import math
from typing import Any

from criticr_jax.data.passages import passage_in
from criticr_jax.data.retriever import Hit


def parse_hits(reply: Any, queries: int, k: int) -> list[list[Hit]]:
    """Raises ValueError unless the reply holds one list of documents for each query."""
    lists = reply.get("result") if isinstance(reply, dict) and not reply.get("error") else None
    if not isinstance(lists, list) or not all(isinstance(hits, list) for hits in lists):
        raise ValueError("it has no result that is a list of lists")
    if len(lists) != queries:
        raise ValueError(f"it has {len(lists)} lists for {queries} queries")
    return [[_parse_hit(hit) for hit in hits[:k]] for hits in lists]


def without_surrogates(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokeniser or file accepts."""
    return text.encode(errors="replace").decode()


def _parse_hit(hit: Any) -> Hit:
    document = hit.get("document", hit) if isinstance(hit, dict) else None
    if not isinstance(document, dict):
        raise ValueError("a hit is not a document")
    document = {key: value for key, value in document.items() if value is not None}
    if not ("contents" in document or "text" in document):
        raise ValueError("a document has neither contents nor text")
    passage = passage_in(document)
    return Hit(without_surrogates(passage.id), _score(hit), without_surrogates(passage.contents))


def _score(hit: dict[str, Any]) -> float:
    """0 if it is missing or not finite, which a trajectory's JSON could not hold."""
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        if math.isfinite(score := float(hit["score"])):
            return score
    return 0.0
