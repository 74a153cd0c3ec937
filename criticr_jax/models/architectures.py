"""The supported architectures, and how each one's config.json is read."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.data.folders import read_json
from criticr_jax.models import tensor_names
from criticr_jax.models.encoder_config import EncoderConfig
from criticr_jax.models.layers import ACTIVATIONS

Stored = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Architecture:
    read_config: Callable[[Stored], EncoderConfig]
    namings: tuple[tensor_names.TensorNames, ...]
    """A folder may follow any one of these."""
    fixed: Stored
    """Options that would change the vectors, each with the one value that is implemented."""


class _UnsupportedError(Exception):
    pass


def _require(key: str, value: object, supported: Collection[object]) -> None:
    if value not in list(supported):
        raise _UnsupportedError(
            f"{key} {value!r} is not supported. Use a model with one of: {name_some(supported)}."
        )


def _sizes(stored: Stored) -> dict[str, Any]:
    width, heads = stored["hidden_size"], stored["num_attention_heads"]
    return {
        "layers": stored["num_hidden_layers"],
        "width": width,
        "heads": heads,
        "kv_heads": stored.get("num_key_value_heads") or heads,
        "head_width": stored.get("head_dim") or width // heads,
        "mlp_width": stored["intermediate_size"],
        "vocabulary": stored["vocab_size"],
        "positions": stored["max_position_embeddings"],
        "activation": stored["hidden_act"],
    }


def _bert_config(stored: Stored) -> EncoderConfig:
    return EncoderConfig(
        **_sizes(stored),
        token_types=stored.get("type_vocab_size", 2),
        norm_epsilon=stored.get("layer_norm_eps", 1e-12),
        dropout=stored["hidden_dropout_prob"],
        attention_output_dropout=stored["hidden_dropout_prob"],
    )


def _distilbert_config(stored: Stored) -> EncoderConfig:
    return EncoderConfig(
        layers=stored["n_layers"],
        width=stored["dim"],
        heads=stored["n_heads"],
        kv_heads=stored["n_heads"],
        head_width=stored["dim"] // stored["n_heads"],
        mlp_width=stored["hidden_dim"],
        vocabulary=stored["vocab_size"],
        positions=stored["max_position_embeddings"],
        activation=stored["activation"],
        norm_epsilon=1e-12,
        dropout=stored["dropout"],
    )


def _roberta_config(stored: Stored) -> EncoderConfig:
    bert, padding = _bert_config(stored), stored.get("pad_token_id", 1)
    return dataclasses.replace(bert, positions=bert.positions - padding - 1, padding_id=padding)


def _gte_config(stored: Stored) -> EncoderConfig:
    bert = _bert_config({"type_vocab_size": 1, **stored})
    rope = _rope(stored, bert.head_width, ("default", "linear", "ntk"))
    return dataclasses.replace(bert, gated=True, **rope)


def _qwen3_config(stored: Stored) -> EncoderConfig:
    for kind in stored.get("layer_types") or ():
        _require("layer_types", kind, ["full_attention"])
    sizes = _sizes({"head_dim": 128, **stored})
    return EncoderConfig(
        **sizes,
        **_rope(stored, sizes["head_width"], ("default", "linear")),
        gated=True,
        biases=False,
        causal=True,
        pre_norm=True,
        rms_norm=True,
        head_norms=True,
        norm_epsilon=stored.get("rms_norm_eps", 1e-6),
    )


def _rope(stored: Stored, head_width: int, kinds: Collection[str]) -> dict[str, Any]:
    """transformers 5 gathers in rope_parameters what 4 kept in rope_theta and rope_scaling."""
    rope = {**stored, **(stored.get("rope_scaling") or stored.get("rope_parameters") or {})}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    _require("the RoPE type", kind, kinds)
    _require("partial_rotary_factor", rope.get("partial_rotary_factor") or 1, [1])
    _require("mixed_b", rope.get("mixed_b"), [None])
    base, factor = float(rope["rope_theta"]), 1.0 if kind == "default" else float(rope["factor"])
    if kind == "ntk":
        # GTE's scaling is static: it holds for short texts too.
        base, factor = base * factor, factor ** (2 / head_width)
    return {"rope_base": base, "rope_divisor": factor}


_ENCODER = {"is_decoder": False, "position_embedding_type": "absolute"}
_ROBERTA = Architecture(_roberta_config, (tensor_names.ROBERTA,), _ENCODER)
_GTE = Architecture(
    _gte_config,
    (tensor_names.GTE_PACKED, tensor_names.GTE_UNPACKED),
    {
        "position_embedding_type": "rope",
        "layer_norm_type": "layer_norm",
        "logn_attention_scale": False,
        "pack_qkv": True,
    },
)
ARCHITECTURES = {
    "bert": Architecture(_bert_config, (tensor_names.BERT,), _ENCODER),
    "distilbert": Architecture(_distilbert_config, (tensor_names.DISTILBERT,), _ENCODER),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "new": _GTE,
    "gte": _GTE,
    "qwen3": Architecture(
        _qwen3_config,
        (tensor_names.QWEN3,),
        {
            "attention_bias": False,
            "use_sliding_window": False,
            "is_causal": True,
            "use_bidirectional_attention": False,
        },
    ),
}


def read_architecture(folder: Path) -> tuple[Architecture, EncoderConfig]:
    """Reads config.json alone."""
    path = folder / "config.json"
    if not path.is_file():
        raise CriticrError(f"{folder} has no config.json. Give a Hugging Face model folder.")
    stored = read_json(path)
    try:
        _require("model_type", stored.get("model_type"), ARCHITECTURES)
        architecture = ARCHITECTURES[stored["model_type"]]
        for key, value in architecture.fixed.items():
            if stored.get(key) is not None:
                _require(key, stored[key], [value])
        config = architecture.read_config(stored)
        _require("activation", config.activation, ACTIVATIONS)
    except _UnsupportedError as fault:
        raise CriticrError(f"{path}: {fault}") from None
    except KeyError as key:
        raise CriticrError(f"{path} lacks {key}. Save the model again.") from None
    return architecture, config
