"""The operations of `models.operations`, each from a fused kernel."""

from typing import override

import jax
import jax.numpy as jnp

from criticr_jax.models.dropout import Dropout
from criticr_jax.models.encoder_config import EncoderConfig
from criticr_jax.models.kernels import attention, mlp, norm, pooling
from criticr_jax.models.layers import Linear, Norm, read_optional
from criticr_jax.models.operations import XlaOperations
from criticr_jax.models.packing import Stream
from criticr_jax.models.runtime import Compute


class TritonOperations(XlaOperations):
    """An encoder's operations on one stream, which needs no bands. cuBLAS does `project`."""

    def __init__(self, config: EncoderConfig, compute: Compute, stream: Stream) -> None:
        super().__init__(config, compute, stream)
        self._text_ranges = stream.find_text_ranges()

    @override
    def attend(self, projected: jax.Array, bias: jax.Array | None) -> jax.Array:
        config = attention.AttentionConfig(
            heads=self.config.heads,
            kv_heads=self.config.kv_heads,
            head_dim=self.config.head_width,
            causal=self.config.causal,
        )
        return attention.apply_attention(config, projected, bias, self.rotation, *self._text_ranges)

    @override
    def add_and_normalize(
        self,
        layer: Norm,
        update: jax.Array,
        bias: jax.Array | None,
        dropout: Dropout,
        residual: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array]:
        config = norm.NormConfig(
            epsilon=layer.epsilon, dropout_rate=dropout.rate, returns_sum=self.config.pre_norm
        )
        parameters = layer.scale[...], read_optional(layer.bias)
        sums, normalized = norm.add_and_normalize(
            config, update, bias, dropout.keys, residual, *parameters
        )
        return normalized if sums is None else sums, normalized

    @override
    def apply_mlp(self, states: jax.Array, up: Linear, dropout: Dropout, down: Linear) -> jax.Array:
        config = mlp.MlpConfig(
            activation=self.config.activation, gated=self.config.gated, dropout_rate=dropout.rate
        )
        up_kernel, down_kernel = (linear.kernel[...].astype(states.dtype) for linear in (up, down))
        bias = read_optional(up.bias)
        return mlp.apply_mlp(config, states, up_kernel, bias, dropout.keys, down_kernel)

    @override
    def sum_by_text(self, states: jax.Array, weights: jax.Array) -> jax.Array:
        return pooling.sum_by_text(states, jnp.asarray(weights, jnp.float32), self.stream)
