"""Finds the blocks of search results in a raw transcript, so that no tag in them acts."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from criticr_jax.agent.protocols import REACT, AgentProtocol
from criticr_jax.importing.runs import Unusable

_REACT_LINE = r"\n[ \t*_#]{0,8}(?i:%s)[ \d*_]{0,8}:"
_OBSERVATION = re.compile(_REACT_LINE % "observation")
_THOUGHT = re.compile(_REACT_LINE % "thought")
_ACTION = re.compile(_REACT_LINE % "action")
_NEXT_PASSAGE = r"Doc \d+ ?\(Title: |\(\d+\)\S"


class Block(NamedTuple):
    start: int
    end: int
    listing: str


def first_results(text: str, protocol: AgentProtocol) -> re.Match[str] | None:
    return (_OBSERVATION if protocol is REACT else _opening(protocol)).search(text)


def find_results(text: str, protocol: AgentProtocol) -> Iterator[Block]:
    return _observations(text) if protocol is REACT else _tagged_blocks(text, protocol)


def _opening(protocol: AgentProtocol, gap: str = r"\s*") -> re.Pattern[str]:
    """Results follow a search. Elsewhere their tag is only being talked about."""
    search_end, opening = protocol.actions["search"].closing, protocol.evidence.opening.strip()
    return re.compile(f"{re.escape(search_end)}({gap}{re.escape(opening)})")


def _tagged_blocks(text: str, protocol: AgentProtocol) -> Iterator[Block]:
    tag = re.escape(protocol.evidence.closing.strip())
    closing = re.compile(rf"{tag}(?:\r?\n)*")
    # A passage may hold the closing tag too. The true one ends a line, and the listing.
    true_closing = re.compile(rf"{tag}(?:(?:\r?\n)++|\Z)(?!{tag}|{_NEXT_PASSAGE})")
    openings, on_a_new_line = _opening(protocol), _opening(protocol, r"[^\S\n]*\n\s*")
    position = 0
    while opened := openings.search(text, position):
        following = (on_a_new_line if "\n" in opened[0] else openings).search(text, opened.end())
        span = opened.end(), following.start() if following else len(text)
        closed = true_closing.search(text, *span) or closing.search(text, *span)
        if not closed:
            raise Unusable("unclosed_results", "a block of results is cut off before its end")
        position = closed.end()
        yield Block(opened.start(1), position, text[opened.end() : closed.start()])


def _observations(text: str) -> Iterator[Block]:
    position = 0
    while opened := _OBSERVATION.search(text, position):
        following = _OBSERVATION.search(text, opened.end())
        span = opened.end(), following.start() if following else len(text)
        # Nothing closes an observation. It may span lines, and an agent may skip its thought.
        resumed = _THOUGHT.search(text, *span) or _ACTION.search(text, *span)
        position = resumed.start() + 1 if resumed else span[1]
        yield Block(opened.start(), position, text[opened.end() : position])
