"""The one transformer encoder: every architecture, on a packed token stream."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from criticr_jax.models.dropout import Dropout, create_dropout, fold_in, token_keys
from criticr_jax.models.encoder_config import EncoderConfig
from criticr_jax.models.layers import Linear, Norm, add_bias, read_optional
from criticr_jax.models.operations import XlaOperations
from criticr_jax.models.packing import Stream
from criticr_jax.models.positions import position_rows
from criticr_jax.models.runtime import Compute
from criticr_jax.models.stacking import run_stack

Weights = Mapping[str, Any]
"""Arrays as `weight_shapes` lists them, or `jax.ShapeDtypeStruct`s for a model to lower."""


class Layers(nnx.Module):
    """Every layer. Weights are stacked on a leading axis; a call takes one slice."""

    def __init__(self, config: EncoderConfig, weights: Weights) -> None:
        def linear(name: str) -> Linear:
            return Linear(weights[f"layers.{name}.kernel"], weights.get(f"layers.{name}.bias"))

        def norm(name: str) -> Norm:
            return _norm(config, weights, f"layers.{name}")

        self.config = config
        self.attention_in, self.attention_out = linear("attention_in"), linear("attention_out")
        self.mlp_in, self.mlp_out = linear("mlp_in"), linear("mlp_out")
        self.attention_norm, self.mlp_norm = norm("attention_norm"), norm("mlp_norm")
        self.query_norm = norm("query_norm") if config.head_norms else None
        self.key_norm = norm("key_norm") if config.head_norms else None

    def __call__(
        self,
        states: jax.Array,  # [tokens, width]
        operations: XlaOperations,
        keys: jax.Array | None,  # uint32 [tokens]
    ) -> jax.Array:
        config, normalize = self.config, operations.add_and_normalize
        attention_dropout = create_dropout(config.attention_output_dropout, keys, site=0)
        mlp_dropout = create_dropout(config.dropout, keys, site=1)
        gate_dropout = create_dropout(config.dropout if config.gated else 0, keys, site=2)
        attention_bias, mlp_bias = map(read_optional, (self.attention_out.bias, self.mlp_out.bias))

        residual = inputs = states
        if config.pre_norm:
            residual, inputs = normalize(self.attention_norm, states, None, Dropout(), None)
        update = self._attend(inputs, operations)
        norm = self.mlp_norm if config.pre_norm else self.attention_norm
        residual, inputs = normalize(norm, update, attention_bias, attention_dropout, residual)
        update = operations.apply_mlp(inputs, self.mlp_in, gate_dropout, self.mlp_out)
        if config.pre_norm:
            return residual + mlp_dropout(add_bias(update, mlp_bias))
        return normalize(self.mlp_norm, update, mlp_bias, mlp_dropout, residual)[1]

    def _attend(self, states: jax.Array, operations: XlaOperations) -> jax.Array:
        """Returns attention's output, before its last bias."""
        projected = operations.project(self.attention_in, states)
        bias = read_optional(self.attention_in.bias)
        if self.query_norm is not None and self.key_norm is not None:
            *sides, value = operations.split_projection(add_bias(projected, bias))
            normalized = (
                norm(side.reshape(-1, self.config.head_width)).reshape(side.shape)
                for norm, side in zip((self.query_norm, self.key_norm), sides, strict=True)
            )
            projected, bias = jnp.concatenate([*normalized, value], axis=-1), None
        return operations.project(self.attention_out, operations.attend(projected, bias))


class Encoder(nnx.Module):
    def __init__(self, config: EncoderConfig, weights: Weights, compute: Compute) -> None:
        self.config, self.compute = config, compute
        self.words = nnx.Param(weights["words"])
        self.positions = nnx.Param(weights["positions"]) if "positions" in weights else None
        self.types = nnx.Param(weights["types"]) if "types" in weights else None
        self.norm = _norm(config, weights, "norm")
        self.layers = Layers(config, weights)

    def __call__(
        self,
        stream: Stream,
        dropout_seed: jax.Array | None = None,  # uint32 []; None outside training
        *,
        pairs: bool = False,
        remat: bool = False,
    ) -> jax.Array:  # [tokens, width]
        config = self.config
        states = self.words[...][stream.token_ids]
        if self.positions is not None:
            states += self.positions[...][position_rows(stream, config)]
        if self.types is not None:
            types = self.types[...]
            is_second = stream.positions >= stream.broadcast_rows(stream.leading)
            states += jnp.where(is_second[:, None], *types[1::-1]) if pairs else types[0]
        keys = None if dropout_seed is None else token_keys(dropout_seed, stream)
        if not config.pre_norm:
            states = create_dropout(config.dropout, keys, site=config.layers)(self.norm(states))
        operations = self.bind_operations(stream)

        def run_layer(states: jax.Array, numbered: tuple[jax.Array, Layers]) -> jax.Array:
            number, layer = numbered
            return layer(states, operations, None if keys is None else fold_in(keys, number))

        stacked = jnp.arange(config.layers), self.layers
        states = states.astype(self.compute.dtype)
        states = run_stack(run_layer, states, stacked, platform=self.compute.platform, remat=remat)
        return self.norm(states) if config.pre_norm else states

    def bind_operations(self, stream: Stream) -> XlaOperations:
        """Returns the operations on `stream`, from the kernels that `self.compute` selects."""
        if not self.compute.triton:
            return XlaOperations(self.config, self.compute, stream)
        # Triton is optional, and slow to import.
        from criticr_jax.models.kernels.operations import TritonOperations

        return TritonOperations(self.config, self.compute, stream)


def _norm(config: EncoderConfig, weights: Weights, name: str) -> Norm:
    bias = None if config.rms_norm else weights[f"{name}.bias"]
    return Norm(weights[f"{name}.scale"], bias, config.norm_epsilon)
