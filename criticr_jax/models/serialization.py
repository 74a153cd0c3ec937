"""The stored form of a model's description and settings.

The keys are format version 1. They stay as they are when an attribute is renamed or added.
"""

from collections.abc import Mapping
from typing import Any

from criticr_jax.models.description import Description
from criticr_jax.models.encoder_config import EncoderConfig
from criticr_jax.models.settings import ModelSettings


def serialize_encoder_config(config: EncoderConfig) -> dict[str, Any]:
    """Returns the fields that decide a vector. Dropout rates do not.

    Add a new key only where its value is not the default, or every stored index is rejected.
    """
    return {
        "layers": config.layers,
        "width": config.width,
        "heads": config.heads,
        "kv_heads": config.kv_heads,
        "head_width": config.head_width,
        "mlp_width": config.mlp_width,
        "vocabulary": config.vocabulary,
        "positions": config.positions,
        "token_types": config.token_types,
        "padding_id": config.padding_id,
        "rope_base": config.rope_base,
        "rope_divisor": config.rope_divisor,
        "activation": config.activation,
        "gated": config.gated,
        "biases": config.biases,
        "causal": config.causal,
        "pre_norm": config.pre_norm,
        "rms_norm": config.rms_norm,
        "head_norms": config.head_norms,
        "norm_epsilon": config.norm_epsilon,
    }


def serialize_description(description: Description) -> dict[str, Any]:
    """Returns the part of an embedder's fingerprint that its JSON files and settings decide."""
    return {
        "encoder": serialize_encoder_config(description.encoder),
        "dense": [module.activation for module in description.dense],
        "pooling": description.pooling,
        "include_prompt": description.include_prompt,
        "normalize": description.normalize,
        "query_prompt": description.query_prompt,
        "passage_prompt": description.passage_prompt,
        # A list, since it is compared with a copy that has been through JSON.
        "instruction_frame": list(description.instruction_frame),
        "max_length": description.max_length,
        "lower_case": description.lower_case,
    }


def serialize_overrides(settings: ModelSettings) -> dict[str, Any]:
    """Returns the settings that an index must apply again when it loads its model."""
    return {
        "pooling": settings.pooling,
        "query_prompt": settings.query_prompt,
        "passage_prompt": settings.passage_prompt,
        "max_length": settings.max_length,
        "head_width": settings.head_width,
    }


def deserialize_overrides(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `ModelSettings` keyword arguments for what `serialize_overrides` stored."""
    return {
        "pooling": record.get("pooling"),
        "query_prompt": record.get("query_prompt"),
        "passage_prompt": record.get("passage_prompt"),
        "max_length": record.get("max_length"),
        "head_width": record.get("head_width"),
    }
