"""The stored form of a stopper's settings, rule, heads and word counts.

The keys are format version 1. They stay as they are when an attribute is renamed or added.
A `deserialize_*` function raises `LookupError`, `TypeError` or `ValueError` for a damaged record.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from criticr_jax.stopping.heads import Head
from criticr_jax.stopping.rules import Cap, Description, FourState, LittleToGain, Rule
from criticr_jax.stopping.settings import PredictorSettings, RuleSettings

if TYPE_CHECKING:
    from criticr_jax.data.words import TermCounts


def serialize_predictor_settings(settings: PredictorSettings) -> dict[str, Any]:
    """Returns the settings that decide the features."""
    return {
        "precision": settings.precision,
        "encoder": settings.encoder,
        "regressor_epochs": settings.regressor_epochs,
        "regressor_batch_size": settings.regressor_batch_size,
        "regressor_learning_rate": settings.regressor_learning_rate,
        "regressor_loss": settings.regressor_loss,
        "final_answers": settings.final_answers,
        "seed": settings.seed,
    }


def serialize_rule_settings(settings: RuleSettings) -> dict[str, Any]:
    """Returns the settings that decide the rule, once the features are known."""
    return {
        "regressors": settings.regressors,
        "rule": settings.rule,
        "keep_quality": settings.keep_quality,
        "confidence": settings.confidence,
        "thresholds": settings.thresholds,
        "window": settings.window,
        "reasoner_billions": settings.reasoner_billions,
        "critic_billions": settings.critic_billions,
        "prompt_token_cost": settings.prompt_token_cost,
        "retrieval_cost": settings.retrieval_cost,
    }


def serialize_rule(rule: Rule | None) -> dict[str, Any] | None:
    """Returns a rule's kind and thresholds, or None for no rule."""
    if isinstance(rule, FourState):
        return {"kind": "four-state", "quality": rule.quality, "utility": rule.utility}
    if isinstance(rule, LittleToGain):
        return {"kind": "gain", "least_gain": rule.least_gain}
    return None if rule is None else {"kind": "cap", "searches": rule.searches}


def deserialize_rule(record: Mapping[str, Any] | None) -> Rule | None:
    """Reverses `serialize_rule`."""
    if record is None:
        return None
    match record["kind"]:
        case "four-state":
            return FourState(quality=record["quality"], utility=record["utility"])
        case "gain":
            return LittleToGain(least_gain=record["least_gain"])
        case "cap":
            return Cap(searches=record["searches"])
    raise ValueError(f"The rule kind {record['kind']!r} is not known.")


def serialize_description(description: Description) -> dict[str, Any]:
    """Returns the `stopper` entry of a stopper's result."""
    return {
        "name": description.name,
        "rule": serialize_rule(description.rule),
        "sources": description.sources,
        "needs_local_index": description.needs_local_index,
    }


def deserialize_description(record: Mapping[str, Any]) -> Description:
    """Reverses `serialize_description`."""
    return Description(
        name=record["name"],
        rule=deserialize_rule(record["rule"]),
        sources=record["sources"],
        needs_local_index=record["needs_local_index"],
    )


def serialize_head(head: Head) -> dict[str, Any]:
    """Returns one entry of `heads.json`."""
    return {
        "features": head.features,
        "window": head.window,
        "means": head.means,
        "spreads": head.spreads,
        "layers": head.layers,
    }


def deserialize_head(record: Mapping[str, Any]) -> Head:
    """Reverses `serialize_head`."""
    return Head(
        features=record["features"],
        window=record["window"],
        means=record["means"],
        spreads=record["spreads"],
        layers=record["layers"],
    )


def serialize_term_counts(counts: "TermCounts") -> dict[str, Any]:
    """Returns the contents of `terms.json`."""
    return {"language": counts.language, "passages": counts.passages, "holding": counts.holding}


def deserialize_term_counts(record: Mapping[str, Any]) -> "TermCounts":
    """Reverses `serialize_term_counts`."""
    # It imports bm25s, which most stoppers do not need.
    from criticr_jax.data.words import TermCounts

    return TermCounts(
        language=record["language"], passages=record["passages"], holding=record["holding"]
    )
