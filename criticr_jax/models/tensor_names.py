"""How each family of encoders names its tensors in a Hugging Face folder."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorNames:
    prefixes: tuple[str, ...]
    """Before every encoder tensor, in folders saved with a task head."""
    outer_modules: Mapping[str, str]
    """Our tables and outer norm, and theirs."""
    layer: str
    layer_modules: Mapping[str, tuple[str, ...]]
    """Our modules in a layer, and theirs. Several of theirs join into one along the outputs."""
    unused: tuple[str, ...]
    """Prefixes of tensors that play no part in an embedding."""

    def of_weight(self, ours: str, layers: int) -> list[list[str]]:
        """The tensors that one of our weights joins, in each layer that it spans."""
        module, _, leaf = ours.removeprefix("layers.").partition(".")
        leaf = "bias" if leaf == "bias" else "weight"
        if not ours.startswith("layers."):
            return [[f"{self.outer_modules[module]}.{leaf}"]]
        parts = self.layer_modules[module]
        return [[f"{self.layer}.{n}.{part}.{leaf}" for part in parts] for n in range(layers)]

    def plain(self, name: str) -> str:
        for prefix in self.prefixes:
            name = name.removeprefix(prefix)
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


_EMBEDDINGS = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
}
_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")
_SELF_ATTENTION = {
    "attention_in": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention_out": ("self_attn.o_proj",),
}
_GATED_MLP = {"mlp_in": ("mlp.up_proj", "mlp.gate_proj"), "mlp_out": ("mlp.down_proj",)}

BERT = TensorNames(
    prefixes=("bert.",),
    outer_modules=_EMBEDDINGS,
    layer="encoder.layer",
    layer_modules={
        "attention_in": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention_out": ("attention.output.dense",),
        "attention_norm": ("attention.output.LayerNorm",),
        "mlp_in": ("intermediate.dense",),
        "mlp_out": ("output.dense",),
        "mlp_norm": ("output.LayerNorm",),
    },
    unused=(*_BUFFERS, "pooler.", "cls."),
)
ROBERTA = dataclasses.replace(
    BERT, prefixes=("roberta.",), unused=(*_BUFFERS, "pooler.", "lm_head.")
)
DISTILBERT = TensorNames(
    prefixes=("distilbert.",),
    outer_modules=_EMBEDDINGS,
    layer="transformer.layer",
    layer_modules={
        "attention_in": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention_out": ("attention.out_lin",),
        "attention_norm": ("sa_layer_norm",),
        "mlp_in": ("ffn.lin1",),
        "mlp_out": ("ffn.lin2",),
        "mlp_norm": ("output_layer_norm",),
    },
    unused=(*_BUFFERS, "vocab_"),
)
GTE_PACKED = TensorNames(
    prefixes=("new.", "gte.", "new."),
    outer_modules=_EMBEDDINGS,
    layer="encoder.layer",
    layer_modules={
        "attention_in": ("attention.qkv_proj",),
        "attention_out": ("attention.o_proj",),
        "attention_norm": ("attn_ln",),
        "mlp_in": ("mlp.up_gate_proj",),
        "mlp_out": ("mlp.down_proj",),
        "mlp_norm": ("mlp_ln",),
    },
    # A GTE embedder's classifier weighs tokens for sparse search.
    unused=(*_BUFFERS, "pooler.", "lm_head.", "classifier."),
)
GTE_UNPACKED = dataclasses.replace(
    GTE_PACKED,
    layer="layers",
    layer_modules={
        **_SELF_ATTENTION,
        **_GATED_MLP,
        "attention_norm": ("post_attention_layernorm",),
        "mlp_norm": ("post_mlp_layernorm",),
    },
)
QWEN3 = TensorNames(
    prefixes=("model.",),
    outer_modules={"words": "embed_tokens", "norm": "norm"},
    layer="layers",
    layer_modules={
        **_SELF_ATTENTION,
        **_GATED_MLP,
        "query_norm": ("self_attn.q_norm",),
        "key_norm": ("self_attn.k_norm",),
        "attention_norm": ("input_layernorm",),
        "mlp_norm": ("post_attention_layernorm",),
    },
    unused=("lm_head.",),
)
