"""What sets one encoder apart from another, and the weights that follow from it."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """The defaults are BERT's."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    """Each key and value head serves `heads // kv_heads` neighbouring query heads."""
    head_width: int
    mlp_width: int
    vocabulary: int
    positions: int
    """The most tokens that a text may have."""
    token_types: int = 0
    padding_id: int | None = None
    """RoBERTa's: this token takes the position of the same number, and the rest count past it."""
    rope_base: float | None = None
    """With it, queries and keys are rotated, and there is no table of positions."""
    rope_divisor: float = 1.0
    """Divides every frequency of the rotation."""
    activation: str
    gated: bool = False
    """The MLP's first product, which then has no bias, gives values and after them their gates."""
    biases: bool = True
    causal: bool = False
    pre_norm: bool = False
    """Norms come before attention and the MLP, and the outer one after the last layer."""
    rms_norm: bool = False
    head_norms: bool = False
    """Each query and key head is normed before its rotation."""
    norm_epsilon: float
    dropout: float = 0.0
    attention_output_dropout: float = 0.0

    @property
    def attention_widths(self) -> tuple[int, int, int]:
        """Of the queries, keys and values, which one product gives side by side."""
        shared = self.kv_heads * self.head_width
        return self.heads * self.head_width, shared, shared

    @property
    def parameters(self) -> int:
        """Of the encoder alone, with no Dense head."""
        return sum(map(math.prod, weight_shapes(self).values()))


BERT_BASE = EncoderConfig(
    layers=12,
    width=768,
    heads=12,
    kv_heads=12,
    head_width=64,
    mlp_width=3072,
    vocabulary=30522,
    positions=512,
    token_types=2,
    activation="gelu",
    norm_epsilon=1e-12,
    dropout=0.1,
    attention_output_dropout=0.1,
)


def weight_shapes(config: EncoderConfig) -> dict[str, tuple[int, ...]]:
    """Every weight that `Encoder` takes. Those of the layers have a leading axis of layers."""
    width = config.width

    def linear(name: str, inputs: int, outputs: int, bias: bool) -> dict[str, tuple[int, ...]]:
        return {f"{name}.kernel": (inputs, outputs)} | (
            {f"{name}.bias": (outputs,)} if bias else {}
        )

    def norm(name: str, features: int) -> dict[str, tuple[int, ...]]:
        leaves = ["scale"] if config.rms_norm else ["scale", "bias"]
        return {f"{name}.{leaf}": (features,) for leaf in leaves}

    hidden = config.mlp_width * (2 if config.gated else 1)
    layer = {
        **linear("attention_in", width, sum(config.attention_widths), config.biases),
        **linear("attention_out", config.attention_widths[0], width, config.biases),
        **linear("mlp_in", width, hidden, config.biases and not config.gated),
        **linear("mlp_out", config.mlp_width, width, config.biases),
        **norm("attention_norm", width),
        **norm("mlp_norm", width),
    }
    if config.head_norms:
        layer |= norm("query_norm", config.head_width) | norm("key_norm", config.head_width)
    shapes = {"words": (config.vocabulary, width), **norm("norm", width)}
    if config.rope_base is None:
        skipped = 0 if config.padding_id is None else config.padding_id + 1
        shapes["positions"] = (skipped + config.positions, width)
    if config.token_types:
        shapes["types"] = (config.token_types, width)
    return shapes | {f"layers.{name}": (config.layers, *shape) for name, shape in layer.items()}
