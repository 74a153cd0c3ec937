"""What goes before queries and passages, and where in it a model takes an instruction."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from criticr_jax.data.retriever import DEFAULT_INSTRUCTION
from criticr_jax.models.settings import ModelSettings

FRAME_KEY = "query_instruction_frame"
"""Where an export keeps its frame. Other libraries would put a placeholder before each query."""
_PLACEHOLDER = "{instruction}"
_INSTRUCT_FORM = re.compile(r"(Instruct: ).*(\nQuery: ?)", re.DOTALL)


class Prompts(NamedTuple):
    query: str
    passage: str
    instruction_frame: tuple[str, ...]
    """The text around an instruction, which joins these. Empty if the model takes none."""


def read_prompts(config: Mapping[str, Any], settings: ModelSettings) -> Prompts:
    """`config` is the folder's config_sentence_transformers.json."""
    stored = config.get("prompts") or {}

    def choose(override: str | None, *names: str) -> str:
        names = (*names, config.get("default_prompt_name", ""))
        own = next((stored[name] for name in names if stored.get(name)), "")
        return own if override is None else override

    # Stella calls its prompt for retrieval s2p_query.
    query = choose(settings.query_prompt, "query", "s2p_query")
    passage = choose(settings.passage_prompt, "document", "passage", "corpus")
    frame = tuple(config.get(FRAME_KEY) or ()) if settings.query_prompt is None else ()
    # The prompt may have been edited since the export.
    if frame and re.fullmatch(".*".join(map(re.escape, frame)), query, re.DOTALL):
        return Prompts(query, passage, frame)
    if _PLACEHOLDER in query:
        frame = tuple(query.split(_PLACEHOLDER))
        return Prompts(DEFAULT_INSTRUCTION.join(frame), passage, frame)
    form = _INSTRUCT_FORM.fullmatch(query)
    return Prompts(query, passage, form.groups() if form else ())
