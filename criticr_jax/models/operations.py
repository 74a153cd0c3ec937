"""The operations that a layer is made of, as XLA runs them on any device.

`kernels.operations` replaces each with a fused kernel, and is checked against these.
"""

import itertools

import jax
import jax.numpy as jnp

from criticr_jax.models.attention import attend
from criticr_jax.models.dropout import Dropout
from criticr_jax.models.encoder_config import EncoderConfig
from criticr_jax.models.layers import ACTIVATIONS, Linear, Norm, add_bias
from criticr_jax.models.packing import Stream, to_bands
from criticr_jax.models.positions import rotate, rotation_of
from criticr_jax.models.runtime import Compute
from criticr_jax.models.stacking import keep


class XlaOperations:
    """An encoder's operations on one stream."""

    def __init__(self, config: EncoderConfig, compute: Compute, stream: Stream) -> None:
        self.config, self.compute, self.stream = config, compute, stream
        self.rotation = rotation_of(stream, config)

    def project(self, linear: Linear, inputs: jax.Array) -> jax.Array:
        """Returns the product of `linear`. The operation that follows adds its bias."""
        return keep(linear.multiply(inputs, self.compute))

    def split_projection(self, projected: jax.Array) -> list[jax.Array]:
        """Returns the queries, keys and values that one product gave side by side."""
        cuts = list(itertools.accumulate(self.config.attention_widths[:2]))
        return jnp.split(projected, cuts, axis=-1)

    def attend(
        self,
        projected: jax.Array,  # [tokens, sum(attention_widths)]
        bias: jax.Array | None,
    ) -> jax.Array:  # [tokens, heads * head_width]
        """Adds `bias`, applies RoPE if the model has it, and attends within each text."""
        head_width = self.config.head_width
        *sides, value = self.split_projection(add_bias(projected, bias))
        if self.rotation is not None:
            sides = [
                rotate(side.reshape(len(side), -1, head_width), self.rotation).reshape(side.shape)
                for side in sides
            ]
        inputs = [*sides, value]
        return attend(inputs, self.stream, head_width, self.compute, causal=self.config.causal)

    def add_and_normalize(
        self,
        layer: Norm,
        update: jax.Array,  # [tokens, width]
        bias: jax.Array | None,
        dropout: Dropout,
        residual: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array]:
        """Normalizes `residual + dropout(update + bias)`.

        Returns the next residual, which in a pre-norm model is that sum, and the normalized states.
        """
        sums = dropout(add_bias(update, bias))
        sums = sums if residual is None else residual + sums
        normalized = layer(sums)
        return sums if self.config.pre_norm else normalized, normalized

    def apply_mlp(
        self,
        states: jax.Array,  # [tokens, width]
        up: Linear,
        dropout: Dropout,
        down: Linear,
    ) -> jax.Array:
        """Returns the MLP's output, before the bias of `down`."""

        # Redone in the backward pass, which costs less than storing its float32 steps.
        @jax.checkpoint
        def activate(hidden: jax.Array) -> jax.Array:
            activation, wide = ACTIVATIONS[self.config.activation], hidden.astype(jnp.float32)
            if not self.config.gated:
                return dropout(activation(wide)).astype(hidden.dtype)
            values, gates = jnp.split(wide, 2, axis=-1)
            return dropout(activation(gates) * values).astype(hidden.dtype)

        return self.project(down, activate(keep(up(states, self.compute))))

    def sum_by_text(
        self,
        states: jax.Array,  # [tokens, width]
        weights: jax.Array,  # bool or int [tokens]
    ) -> jax.Array:  # float32 [rows, width]
        """Sums `states * weights` over each text's tokens."""
        columns = states, weights[:, None].astype(jnp.float32)
        bands = zip(*(to_bands(values, self.stream) for values in columns), strict=True)
        return jnp.concatenate([(cells * factors).sum(1) for cells, factors in bands])
