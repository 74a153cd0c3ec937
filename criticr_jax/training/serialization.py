"""The stored form of mining's and training's settings, pairs and results.

The keys are format version 1. They stay as they are when an attribute is renamed or added.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from criticr_jax.data.pairs import Pair
from criticr_jax.data.passages import Passage
from criticr_jax.training.index_mining import Draft
from criticr_jax.training.settings import IndexMiningSettings, MiningSettings, TrainingSettings

if TYPE_CHECKING:
    from criticr_jax.training.layout import Layout


def serialize_mining_settings(settings: MiningSettings) -> dict[str, Any]:
    """Returns the recorded mining settings. `rewritten_queries` shows in the pairs' fingerprint."""
    return {
        "f1_threshold": settings.f1_threshold,
        "max_negatives": settings.max_negatives,
        "default_instruction": settings.default_instruction,
    }


def serialize_index_mining_settings(settings: IndexMiningSettings) -> dict[str, Any]:
    """Returns the settings that are recorded only when mining has an index."""
    return {"index_negatives": settings.index_negatives, "answer_depth": settings.answer_depth}


def serialize_training_settings(settings: TrainingSettings) -> dict[str, Any]:
    """Returns the settings that decide the weights. Memory and checkpoint settings do not."""
    return {
        "batch_size": settings.batch_size,
        "learning_rate": settings.learning_rate,
        "weight_decay": settings.weight_decay,
        "warmup_fraction": settings.warmup_fraction,
        "max_gradient_norm": settings.max_gradient_norm,
        "seed": settings.seed,
        "epochs": settings.epochs,
        "temperature": settings.temperature,
        "oversample": settings.oversample,
        "hard_negative_scale": settings.hard_negative_scale,
        "matryoshka": settings.matryoshka,
        "validation_fraction": settings.validation_fraction,
    }


def serialize_layout(layout: "Layout") -> dict[str, Any]:
    """Returns a layout as the results of `train` and `plan` give it."""
    return {
        "parts": layout.parts,
        "tokens_per_chunk": layout.tokens_per_chunk,
        "remat": layout.remat,
    }


def serialize_pair(pair: Pair) -> str:
    """Returns the text by which pairs mined without an index are sorted and fingerprinted."""
    return f"Pair({_format_pair_fields(pair)})"


def serialize_draft(draft: Draft) -> str:
    """Returns the text by which pairs mined with an index are sorted and fingerprinted."""
    fields = _format_pair_fields(draft)
    return f"Draft({fields}, answers={draft.answers!r}, useful={draft.useful!r})"


def _format_pair_fields(pair: Pair | Draft) -> str:
    positive = "None" if pair.positive is None else _format_passage(pair.positive)
    return (
        f"question={pair.question!r}, query={pair.query!r}, instruction={pair.instruction!r}, "
        f"positive={positive}, negatives={_format_passage_tuple(pair.negatives)}"
    )


def _format_passage_tuple(passages: Sequence[Passage]) -> str:
    items = ", ".join(map(_format_passage, passages))
    return f"({items},)" if len(passages) == 1 else f"({items})"


def _format_passage(passage: Passage) -> str:
    return f"Passage(id={passage.id!r}, contents={passage.contents!r})"
