"""Weighted sums of each text's token states, straight from the packed stream."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from criticr_jax.models.kernels.launch import launch_kernel
from criticr_jax.models.packing import Stream

_BLOCK_WIDTH = 256


@jax.custom_vjp
def sum_by_text(
    states: jax.Array,  # [tokens, width]
    weights: jax.Array,  # float32 [tokens]; constants to differentiation
    stream: Stream,
) -> jax.Array:  # float32 [rows, width]
    """Sums `states * weights` over each text. Unlike a scatter, it is deterministic."""
    row_count, width = len(stream.lengths), states.shape[1]
    return launch_kernel(
        _pooling_kernel,
        (row_count, triton.cdiv(width, _BLOCK_WIDTH)),
        states=states,
        weights=weights,
        lengths=jnp.asarray(stream.lengths),
        ends=jnp.cumsum(stream.lengths),
        sums=jax.ShapeDtypeStruct((row_count, width), jnp.float32),
        WIDTH=width,
        BLOCK_TOKENS=32,
        BLOCK_WIDTH=_BLOCK_WIDTH,
    )["sums"]


def _run_forward(states: jax.Array, weights: jax.Array, stream: Stream) -> tuple[jax.Array, tuple]:
    # The empty slice carries the type of `states`.
    return sum_by_text(states, weights, stream), (states[:0], weights, stream)


def _run_backward(saved: tuple, sums_grad: jax.Array) -> tuple[jax.Array, None, None]:
    empty, weights, stream = saved
    return (stream.broadcast_rows(sums_grad) * weights[:, None]).astype(empty.dtype), None, None


sum_by_text.defvjp(_run_forward, _run_backward)


@triton.jit
def _pooling_kernel(
    states: tl.tensor,
    weights: tl.tensor,
    lengths: tl.tensor,
    ends: tl.tensor,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    end = tl.load(ends + row)
    total = tl.zeros([BLOCK_TOKENS, BLOCK_WIDTH], tl.float32)
    for offset in range(end - tl.load(lengths + row), end, BLOCK_TOKENS):
        tokens = (offset + tl.arange(0, BLOCK_TOKENS))[:, None]
        pointers = states + tokens.to(tl.int64) * WIDTH + columns[None, :]
        tile = tl.load(pointers, (tokens < end) & (columns < WIDTH)[None, :], 0.0)
        total += tile.to(tl.float32) * tl.load(weights + tokens, tokens < end, 0.0)
    tl.store(sums + row * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)
