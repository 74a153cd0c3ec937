"""Tells the encoder where each token stands in its text: by a table's row, or by a rotation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from criticr_jax.models.encoder_config import EncoderConfig
from criticr_jax.models.packing import Stream


class Rotation(NamedTuple):
    cosines: jax.Array  # float32 [tokens, 1, head_width / 2]
    sines: jax.Array


def position_rows(stream: Stream, config: EncoderConfig) -> jax.Array:  # int32 [tokens]
    if config.padding_id is None:
        return stream.positions
    # A text may spell out the padding token, and RoBERTa does not count it.
    counts = stream.token_ids != config.padding_id
    earlier = jnp.cumsum(counts) - counts
    firsts = jnp.arange(len(counts)) - stream.positions
    return config.padding_id + jnp.where(counts, earlier - earlier[firsts] + 1, 0)


def rotation_of(stream: Stream, config: EncoderConfig) -> Rotation | None:
    if config.rope_base is None:
        return None
    exponents = np.arange(0, config.head_width, 2, dtype=np.float32) / config.head_width
    frequencies = 1 / config.rope_base**exponents / config.rope_divisor
    angles = stream.positions.astype(jnp.float32)[:, None, None] * frequencies
    return Rotation(jnp.cos(angles), jnp.sin(angles))


def rotate(
    heads: jax.Array,  # [tokens, heads, head_width]
    rotation: Rotation,
) -> jax.Array:
    """Feature j turns with feature j + head_width / 2."""
    (first, second), (cosines, sines) = jnp.split(heads.astype(jnp.float32), 2, axis=-1), rotation
    turned = [first * cosines - second * sines, second * cosines + first * sines]
    return jnp.concatenate(turned, axis=-1).astype(heads.dtype)
