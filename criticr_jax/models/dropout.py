"""Dropout whose masks depend on the seed, text and position alone.

A mask drawn for the whole stream would change with packing and with the number of devices.
Hashing each element's coordinates does not, and fuses into the kernel that uses the mask.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from criticr_jax.models.packing import Stream

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


class Dropout(NamedTuple):
    """The dropout of one site in the encoder. The default drops nothing."""

    rate: float = 0.0
    keys: jax.Array | None = None  # uint32 [tokens]

    def __call__(self, values: jax.Array) -> jax.Array:  # [tokens, features]
        if self.keys is None:
            return values
        bits = fold_in(self.keys[:, None], jnp.arange(values.shape[-1]))
        scaled = values.astype(jnp.float32) * (1 / (1 - self.rate))
        return jnp.where(bits >= np.uint32(self.rate * 2**32), scaled, 0).astype(values.dtype)


def create_dropout(
    rate: float,
    keys: jax.Array | None,  # uint32 [tokens]; None outside training
    site: int,
) -> Dropout:
    """Returns a dropout whose mask is independent of every other `site`'s."""
    return Dropout() if keys is None or rate == 0 else Dropout(rate, fold_in(keys, site))


def token_keys(seed: jax.Array, stream: Stream) -> jax.Array:  # uint32 [tokens]
    return fold_in(fold_in(seed, stream.broadcast_rows(stream.text_ids)), stream.positions)


def fold_in(keys: jax.Array, counter: jax.Array | int) -> jax.Array:
    """One SplitMix step on uint32, with MurmurHash3's finaliser."""
    bits = keys + (jnp.asarray(counter, jnp.uint32) + 1) * _GOLDEN_RATIO
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
