"""The texts that the cross-encoders read, and what each of them predicts."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Literal

from criticr_jax.stopping.iterations import CHARACTERS_OF_A_SEGMENT, Iteration

Target = Literal["quality", "utility", "gain", "remaining"]

MARKERS = (
    "[ORIG]",
    "[PREV]",
    "[PREV_SUBQ]",
    "[CURR]",
    "[CURR_SUBQ]",
    "[CURR_TITLE]",
    "[CURR_INFO]",
)
_LIKE_A_MARKER = re.compile(r"\[[A-Z_]{3,10}\]")


def _as_text(foreign: str) -> str:
    """Markers are matched by case, so in a passage they become plain words."""
    return _LIKE_A_MARKER.sub(lambda found: found[0].lower(), foreign)


@dataclasses.dataclass(frozen=True)
class Relation:
    """One cross-encoder."""

    template: str
    """What follows the question and [SEP]."""
    outputs: Mapping[str, Target]
    """By the name of the feature that each gives."""

    def read(self, at: Iteration) -> tuple[str, str]:
        segments = {
            name: _as_text(getattr(at, name)[:CHARACTERS_OF_A_SEGMENT])
            for name in re.findall(r"\{(\w+)\}", self.template)
        }
        return _as_text(at.question), self.template.format_map(segments)


_PASSAGES = "[CURR_TITLE] {titles} [CURR_INFO] {passage_text}"
_PAPERS = {
    "ii": "{thought} [CURR_SUBQ] {query} " + _PASSAGES,
    "ld": "[ORIG] {opening_thought} [SEP] [CURR_SUBQ] {query} [CURR] {thought}",
    "at": "[PREV] {previous_thought} [PREV_SUBQ] {previous_query} [SEP] "
    "[CURR] {thought} [CURR_SUBQ] {query}",
}
_TARGETS: dict[str, Target] = {"u": "utility", "p": "quality"}

SIX = {
    f"{letter}_{name}": Relation(template, {f"{letter}_{name}_pred": target})
    for letter, target in _TARGETS.items()
    for name, template in _PAPERS.items()
}
SHARED = {
    "shared": Relation(
        "[PREV] {previous_thought} [CURR_SUBQ] {query} [CURR] {thought} " + _PASSAGES,
        {f"{letter}_shared_pred": target for letter, target in _TARGETS.items()},
    )
}
RELATIONS = SHARED | SIX
