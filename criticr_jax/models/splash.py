"""Attention on a TPU: the splash kernel, straight on the packed stream.

No text is longer than the widest band, so a window of that width holds all that a token may see.
The kernel skips the blocks outside it, and segment ids part the texts within it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from criticr_jax.models.packing import Stream
from criticr_jax.models.stacking import KEPT


def splash_attention(
    inputs: Sequence[jax.Array],  # queries, keys and values, each [tokens, its heads * head_width]
    stream: Stream,
    head_width: int,
    *,
    causal: bool,
    interpret: bool = False,
) -> jax.Array:  # [tokens, heads * head_width]
    tokens, longest = len(inputs[0]), max(band.places.shape[1] for band in stream.bands)
    # Each block has a fixed cost, but a wide one spends more of its work outside any text.
    block = 128 if tokens <= 128 else 256 if longest <= 256 else 512
    padding = (0, -tokens % block)
    query, key, value = (
        jnp.pad(part, (padding, (0, 0))).reshape(tokens + padding[1], -1, head_width).swapaxes(0, 1)
        for part in inputs
    )
    query = (query.astype(jnp.float32) * head_width**-0.5).astype(query.dtype)
    # Padding is at position 0, so each such token attends to itself and its softmax is finite.
    segments = jnp.cumsum(jnp.pad(stream.positions, padding) == 0, dtype=jnp.int32)

    def run(query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array) -> jax.Array:
        window = (longest - 1, 0 if causal else longest - 1)
        mask = _Window((len(segments), len(segments)), window, offset=0)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * len(query)),
            block_sizes=_square_blocks(block),
            residual_checkpoint_name=KEPT,
            interpret=interpret,
        )
        return kernel(query, key, value, splash.SegmentIds(segments, segments))

    exact = query.dtype == jnp.float32
    mixed = (functools.partial(_in_float32, run) if exact else run)(query, key, value, segments)
    return mixed.swapaxes(0, 1)[:tokens].reshape(tokens, -1)


class _Window(splash.LocalMask):
    """JAX looks at every block of a mask while tracing, so those far outside it must be cheap."""

    def __getitem__(self, block: Any) -> np.ndarray:
        rows, columns = (range(size)[part] for part, size in zip(block, self.shape, strict=True))
        reach = self.window_size[0]
        if reach is not None and max(rows[0] - columns[-1], columns[0] - rows[-1]) > reach:
            return np.zeros((len(rows), len(columns)), bool)
        return super().__getitem__(block)


def _square_blocks(size: int) -> splash.BlockSizes:
    # The fused backward kernel would go over every block, inside the window or not.
    return splash.BlockSizes(
        block_q=size,
        block_kv=size,
        block_q_dkv=size,
        block_kv_dkv=size,
        block_q_dq=size,
        block_kv_dq=size,
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_float32(run: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
    """The kernel takes no precision, and its backward pass is traced outside a plain `with`."""
    with jax.default_matmul_precision("highest"):
        return run(*inputs)


def _in_float32_forward(run: Callable[..., jax.Array], *inputs: jax.Array) -> tuple[jax.Array, Any]:
    with jax.default_matmul_precision("highest"):
        return jax.vjp(run, *inputs)


def _in_float32_gradients(_run: object, pull_back: Any, gradient: jax.Array) -> tuple[Any, ...]:
    with jax.default_matmul_precision("highest"):
        return pull_back(gradient)


_in_float32.defvjp(_in_float32_forward, _in_float32_gradients)
