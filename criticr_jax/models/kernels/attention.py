"""Flash attention on the packed stream, with its backward pass.

Token i attends to the tokens j with starts[i] <= j < ends[i], within a window. Blocks of tokens
ignore text boundaries, so the token count is the only static shape. Queries, keys and values stay
side by side as their projection gives them, and so do their gradients.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from criticr_jax.models.kernels.launch import declare_like, launch_kernel
from criticr_jax.models.positions import Rotation
from criticr_jax.models.stacking import keep

# For heads of up to 64 features.
FORWARD_BLOCKS = {"BLOCK_ROWS": 64, "BLOCK_COLUMNS": 64, "num_warps": 4, "num_stages": 3}
BACKWARD_BLOCKS = {"BLOCK_ROWS": 64, "BLOCK_COLUMNS": 32, "num_warps": 4, "num_stages": 3}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The heads and the mask of one attention layer."""

    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = False
    window: int | None = None
    """The greatest distance between a query and a key that it attends to."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def apply_attention(
    config: AttentionConfig,
    projected: jax.Array,  # [tokens, (heads + 2 * kv_heads) * head_dim]
    bias: jax.Array | None,  # float32 [(heads + 2 * kv_heads) * head_dim]
    rotation: Rotation | None,
    starts: jax.Array,  # int32 [tokens], ascending
    ends: jax.Array,  # int32 [tokens], ascending
) -> jax.Array:  # [tokens, heads * head_dim]
    """Adds `bias` to the queries, keys and values, applies RoPE, and attends."""
    return _run_forward(config, projected, bias, rotation, starts, ends)[0]


def _run_forward(
    config: AttentionConfig,
    projected: jax.Array,
    bias: jax.Array | None,
    rotation: Rotation | None,
    starts: jax.Array,
    ends: jax.Array,
) -> tuple[jax.Array, tuple[Any, ...]]:
    token_count = len(projected)
    # XLA folds this into the preceding cuBLAS call.
    qkv = projected if bias is None else projected + bias.astype(projected.dtype)
    if rotation is not None:
        qkv = _rotate_heads(config, qkv, rotation)
    qkv, blocks = keep(qkv), _choose_blocks(config, FORWARD_BLOCKS)
    results = launch_kernel(
        _attention_forward_kernel,
        (config.heads * triton.cdiv(token_count, blocks["BLOCK_ROWS"]),),
        qkv=qkv,
        starts=starts,
        ends=ends,
        output=jax.ShapeDtypeStruct((token_count, config.heads * config.head_dim), qkv.dtype),
        log_sums=jax.ShapeDtypeStruct((config.heads, token_count), jnp.float32),
        token_count=token_count,
        **_get_head_constants(config),
        **_get_mask_constants(config),
        **blocks,
    )
    output = keep(results["output"])
    return output, (qkv, bias, rotation, starts, ends, output, keep(results["log_sums"]))


def _run_backward(
    config: AttentionConfig, saved: tuple[Any, ...], output_grad: jax.Array
) -> tuple[jax.Array | None, ...]:
    qkv, bias, rotation, starts, ends, output, log_sums = saved
    token_count, blocks = len(qkv), _choose_blocks(config, BACKWARD_BLOCKS)
    block_count = triton.cdiv(token_count, blocks["BLOCK_ROWS"])
    deltas = launch_kernel(
        _attention_delta_kernel,
        (triton.cdiv(token_count * config.heads, 64),),
        output=output,
        output_grad=output_grad,
        deltas=declare_like(log_sums),
        token_count=token_count,
        BLOCK_ROWS=64,
        **_get_head_constants(config),
    )["deltas"]
    bias_shape = jax.ShapeDtypeStruct((block_count, qkv.shape[1]), jnp.float32)
    results = launch_kernel(
        _attention_backward_kernel,
        ((config.heads + config.kv_heads) * block_count,),
        qkv=qkv,
        starts=starts,
        ends=ends,
        cosines=rotation and rotation.cosines,
        sines=rotation and rotation.sines,
        log_sums=log_sums,
        deltas=deltas,
        output_grad=output_grad,
        qkv_grad=declare_like(qkv),
        bias_grads=None if bias is None else bias_shape,
        token_count=token_count,
        **_get_head_constants(config),
        **_get_mask_constants(config),
        **blocks,
    )
    bias_grad = None if bias is None else results["bias_grads"].sum(0)
    return results["qkv_grad"], bias_grad, None, None, None


apply_attention.defvjp(_run_forward, _run_backward)


def _rotate_heads(config: AttentionConfig, qkv: jax.Array, rotation: Rotation) -> jax.Array:
    """A pass of its own, since attention would rotate a key again for each block of queries."""
    head_count = qkv.size // config.head_dim
    return launch_kernel(
        _rotation_kernel,
        (triton.cdiv(head_count, 32),),
        qkv=qkv,
        cosines=rotation.cosines,
        sines=rotation.sines,
        rotated=declare_like(qkv),
        token_count=len(qkv),
        BLOCK_ROWS=32,
        **_get_head_constants(config),
    )["rotated"]


def _choose_blocks(config: AttentionConfig, default: dict[str, int]) -> dict[str, int]:
    """Wider heads take smaller blocks, to fit in registers and shared memory."""
    if config.head_dim <= 64:
        return default
    if config.head_dim <= 128:
        return {"BLOCK_ROWS": 64, "BLOCK_COLUMNS": 32, "num_warps": 4, "num_stages": 2}
    return {"BLOCK_ROWS": 32, "BLOCK_COLUMNS": 32, "num_warps": 4, "num_stages": 1}


def _get_head_constants(config: AttentionConfig) -> dict[str, int]:
    return {
        "HEADS": config.heads,
        "KV_HEADS": config.kv_heads,
        "HEAD_DIM": config.head_dim,
        "BLOCK_DIM": max(16, triton.next_power_of_2(config.head_dim)),
    }


def _get_mask_constants(config: AttentionConfig) -> dict[str, Any]:
    return {
        "LOOKBACK": config.window,
        "LOOKAHEAD": 0 if config.causal else config.window,
        "SCALE": config.head_dim**-0.5,
    }


_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _index_features(HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns a head's feature indices and their mask, each [1, BLOCK_DIM].

    Each half of the head is padded by itself, so that RoPE's pairs are half a block apart.
    """
    tl.static_assert(HEAD_DIM % 2 == 0, "head_dim must be even")
    indices = tl.arange(0, BLOCK_DIM)[None, :]
    if HEAD_DIM == BLOCK_DIM:
        return indices, tl.full([1, BLOCK_DIM], True, tl.int1)
    else:
        in_half = indices % (BLOCK_DIM // 2)
        return in_half + indices // (BLOCK_DIM // 2) * (HEAD_DIM // 2), in_half < HEAD_DIM // 2


@triton.jit
def _load_head(
    head: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    features, is_feature = _index_features(HEAD_DIM, BLOCK_DIM)
    return tl.load(head + rows.to(tl.int64)[:, None] * STRIDE + features, is_feature, 0.0)


@triton.jit
def _store_head(
    head: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    tile: tl.tensor,
    STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    features, is_feature = _index_features(HEAD_DIM, tile.shape[1])
    pointers = head + rows.to(tl.int64)[:, None] * STRIDE + features
    tl.store(pointers, tile.to(head.dtype.element_ty), is_row[:, None] & is_feature)


@triton.jit
def _rotate_tile(
    tile: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    tokens: tl.tensor,
    SIGN: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Rotates feature j with feature j + HEAD_DIM / 2. A SIGN of -1 gives the inverse."""
    ROWS: tl.constexpr = tile.shape[0]
    HALF: tl.constexpr = tile.shape[1] // 2
    pairs = tl.arange(0, HALF)[None, :]
    offsets, is_pair = tokens[:, None] * (HEAD_DIM // 2) + pairs, pairs < HEAD_DIM // 2
    cosine = tl.load(cosines + offsets, is_pair, 0.0)
    sine = tl.load(sines + offsets, is_pair, 0.0) * SIGN
    first, second = tl.split(tl.permute(tl.reshape(tile, [ROWS, 2, HALF]), [0, 2, 1]))
    rotated = tl.join(first * cosine - second * sine, second * cosine + first * sine)
    return tl.reshape(tl.permute(rotated, [0, 2, 1]), [ROWS, 2 * HALF])


@triton.jit
def _find_range(
    starts: tl.tensor,
    ends: tl.tensor,
    tokens: tl.tensor,
    LOOKBACK: tl.constexpr,
    LOOKAHEAD: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the start and end of the tokens that each of `tokens` attends to."""
    start, end = tl.load(starts + tokens), tl.load(ends + tokens)
    if LOOKBACK is not None:
        start = tl.maximum(start, tokens - LOOKBACK)
    if LOOKAHEAD is not None:
        end = tl.minimum(end, tokens + LOOKAHEAD + 1)
    return start, end


@triton.jit
def _locate_block(
    starts: tl.tensor,
    ends: tl.tensor,
    block: tl.tensor,
    token_count: tl.tensor,
    LOOKBACK: tl.constexpr,
    LOOKAHEAD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns a block's rows, their mask, each row's range, and the union of those ranges.

    Rows past the stream's end repeat its last token.
    """
    first_row = block * BLOCK_ROWS
    last_row = tl.minimum(first_row + BLOCK_ROWS, token_count) - 1
    indices = first_row + tl.arange(0, BLOCK_ROWS)
    rows = tl.minimum(indices, last_row)
    row_starts, row_ends = _find_range(starts, ends, rows, LOOKBACK, LOOKAHEAD)
    block_start, _ = _find_range(starts, ends, first_row, LOOKBACK, LOOKAHEAD)
    _, block_end = _find_range(starts, ends, last_row, LOOKBACK, LOOKAHEAD)
    return rows, indices <= last_row, row_starts, row_ends, block_start, block_end


@triton.jit
def _mask_scores(
    scores: tl.tensor, columns: tl.tensor, row_starts: tl.tensor, row_ends: tl.tensor
) -> tl.tensor:
    is_visible = (columns[None, :] >= row_starts[:, None]) & (columns[None, :] < row_ends[:, None])
    return tl.where(is_visible, scores, float("-inf"))


@triton.jit
def _rotation_kernel(
    qkv: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    rotated: tl.tensor,
    token_count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    # A row is one head of one token.
    ROWS_PER_TOKEN: tl.constexpr = HEADS + 2 * KV_HEADS
    indices = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    rows = tl.minimum(indices, token_count * ROWS_PER_TOKEN - 1)
    tile = _load_head(qkv, rows, HEAD_DIM, HEAD_DIM, BLOCK_DIM).to(tl.float32)
    rotated_tile = _rotate_tile(tile, cosines, sines, rows // ROWS_PER_TOKEN, 1, HEAD_DIM)
    is_value = rows % ROWS_PER_TOKEN >= HEADS + KV_HEADS
    tile = tl.where(is_value[:, None], tile, rotated_tile)
    _store_head(rotated, rows, indices == rows, tile, HEAD_DIM, HEAD_DIM)


@triton.jit
def _attention_forward_kernel(
    qkv: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    token_count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    LOOKBACK: tl.constexpr,
    LOOKAHEAD: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    head, block = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    rows, is_row, row_starts, row_ends, block_start, block_end = _locate_block(
        starts, ends, block, token_count, LOOKBACK, LOOKAHEAD, BLOCK_ROWS
    )
    keys = qkv + (HEADS + head // (HEADS // KV_HEADS)) * HEAD_DIM
    query = _load_head(qkv + head * HEAD_DIM, rows, STRIDE, HEAD_DIM, BLOCK_DIM)
    # Finite, since a row may see none of the first columns.
    row_max = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    total = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for offset in range(block_start, block_end, BLOCK_COLUMNS):
        columns = offset + tl.arange(0, BLOCK_COLUMNS)
        clamped = tl.minimum(columns, block_end - 1)
        key = _load_head(keys, clamped, STRIDE, HEAD_DIM, BLOCK_DIM)
        value = _load_head(keys + KV_HEADS * HEAD_DIM, clamped, STRIDE, HEAD_DIM, BLOCK_DIM)
        scores = _mask_scores(tl.dot(query, tl.trans(key)), columns, row_starts, row_ends)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * (SCALE * _LOG2_E))
        weights = tl.exp2(scores * (SCALE * _LOG2_E) - new_max[:, None])
        correction = tl.exp2(row_max - new_max)
        row_sum, row_max = row_sum * correction + tl.sum(weights, 1), new_max
        total = tl.dot(weights.to(value.dtype), value, total * correction[:, None])
    total *= (1 / row_sum)[:, None]
    _store_head(output + head * HEAD_DIM, rows, is_row, total, HEADS * HEAD_DIM, HEAD_DIM)
    tl.store(log_sums + head * token_count + rows, row_max + tl.log2(row_sum), is_row)


@triton.jit
def _attention_delta_kernel(
    output: tl.tensor,
    output_grad: tl.tensor,
    deltas: tl.tensor,
    token_count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    # A row is one head of one token.
    indices = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    rows = tl.minimum(indices, token_count * HEADS - 1)
    products = _load_head(output, rows, HEAD_DIM, HEAD_DIM, BLOCK_DIM).to(tl.float32)
    products *= _load_head(output_grad, rows, HEAD_DIM, HEAD_DIM, BLOCK_DIM).to(tl.float32)
    pointers = deltas + rows % HEADS * token_count + rows // HEADS
    tl.store(pointers, tl.sum(products, 1), indices == rows)


@triton.jit
def _store_gradient(
    qkv_grad: tl.tensor,
    bias_grads: tl.tensor | None,
    head: tl.tensor,
    block: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    tile: tl.tensor,
    STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    _store_head(qkv_grad + head * HEAD_DIM, rows, is_row, tile, STRIDE, HEAD_DIM)
    if bias_grads is not None:
        features, is_feature = _index_features(HEAD_DIM, tile.shape[1])
        sums = tl.sum(tl.where(is_row[:, None], tile, 0.0), 0)[None, :]
        tl.store(bias_grads + block * STRIDE + head * HEAD_DIM + features, sums, is_feature)


@triton.jit
def _attention_backward_kernel(
    qkv: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    cosines: tl.tensor | None,
    sines: tl.tensor | None,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    output_grad: tl.tensor,
    qkv_grad: tl.tensor,
    bias_grads: tl.tensor | None,
    token_count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    LOOKBACK: tl.constexpr,
    LOOKAHEAD: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    # A program owns one block of a query head, or of a key head and its value head. No gradient
    # needs an atomic addition, so the result is deterministic.
    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    GROUP: tl.constexpr = HEADS // KV_HEADS
    head, block = tl.program_id(0) % (HEADS + KV_HEADS), tl.program_id(0) // (HEADS + KV_HEADS)
    own_head = qkv + head * HEAD_DIM
    gradient = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    if head < HEADS:
        rows, is_row, row_starts, row_ends, block_start, block_end = _locate_block(
            starts, ends, block, token_count, LOOKBACK, LOOKAHEAD, BLOCK_ROWS
        )
        keys = qkv + (HEADS + head // GROUP) * HEAD_DIM
        query = _load_head(own_head, rows, STRIDE, HEAD_DIM, BLOCK_DIM)
        upstream = _load_head(output_grad + head * HEAD_DIM, rows, WIDTH, HEAD_DIM, BLOCK_DIM)
        log_sum = tl.load(log_sums + head * token_count + rows)[:, None]
        delta = tl.load(deltas + head * token_count + rows)[:, None]
        for offset in range(block_start, block_end, BLOCK_COLUMNS):
            columns = offset + tl.arange(0, BLOCK_COLUMNS)
            clamped = tl.minimum(columns, block_end - 1)
            key = _load_head(keys, clamped, STRIDE, HEAD_DIM, BLOCK_DIM)
            value = _load_head(keys + KV_HEADS * HEAD_DIM, clamped, STRIDE, HEAD_DIM, BLOCK_DIM)
            scores = _mask_scores(tl.dot(query, tl.trans(key)), columns, row_starts, row_ends)
            weights = tl.exp2(scores * (SCALE * _LOG2_E) - log_sum)
            score_grad = weights * (tl.dot(upstream, tl.trans(value)) - delta)
            gradient = tl.dot(score_grad.to(key.dtype), key, gradient)
    else:
        # The queries that see a key lie in the mirror image of the window.
        rows, is_row, row_starts, row_ends, block_start, block_end = _locate_block(
            starts, ends, block, token_count, LOOKAHEAD, LOOKBACK, BLOCK_ROWS
        )
        key = _load_head(own_head, rows, STRIDE, HEAD_DIM, BLOCK_DIM)
        value = _load_head(own_head + KV_HEADS * HEAD_DIM, rows, STRIDE, HEAD_DIM, BLOCK_DIM)
        value_grad = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
        for step in range(tl.cdiv(block_end - block_start, BLOCK_COLUMNS) * GROUP):
            query_head = (head - HEADS) * GROUP + step % GROUP
            columns = block_start + step // GROUP * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
            clamped = tl.minimum(columns, block_end - 1)
            feature = query_head * HEAD_DIM
            queries = _load_head(qkv + feature, clamped, STRIDE, HEAD_DIM, BLOCK_DIM)
            upstreams = _load_head(output_grad + feature, clamped, WIDTH, HEAD_DIM, BLOCK_DIM)
            other_log_sums = tl.load(log_sums + query_head * token_count + clamped)[None, :]
            other_deltas = tl.load(deltas + query_head * token_count + clamped)[None, :]
            scores = _mask_scores(tl.dot(key, tl.trans(queries)), columns, row_starts, row_ends)
            weights = tl.exp2(scores * (SCALE * _LOG2_E) - other_log_sums)
            value_grad = tl.dot(weights.to(key.dtype), upstreams, value_grad)
            score_grad = weights * (tl.dot(value, tl.trans(upstreams)) - other_deltas)
            gradient = tl.dot(score_grad.to(key.dtype), queries, gradient)
        _store_gradient(
            qkv_grad, bias_grads, head + KV_HEADS, block, rows, is_row, value_grad, STRIDE, HEAD_DIM
        )
    gradient *= SCALE
    if cosines is not None:
        gradient = _rotate_tile(gradient, cosines, sines, rows, -1, HEAD_DIM)
    _store_gradient(qkv_grad, bias_grads, head, block, rows, is_row, gradient, STRIDE, HEAD_DIM)
