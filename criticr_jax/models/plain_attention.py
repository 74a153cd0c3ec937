"""Attention over one band in float32, from ordinary array operations that any device runs."""

import jax
import jax.numpy as jnp

_WIDEST_WHOLE_BAND = 1024
_QUERIES_IN_BLOCK = 128


def plain_attention(
    *inputs: jax.Array,  # queries, keys and values, each [rows, width, its heads, head_width]
    lengths: jax.Array,  # int32 [rows], at least 1
    causal: bool,
) -> jax.Array:  # as the queries
    # With heads leading, a CPU runs this three times as fast as jax.nn's attention.
    query, key, value = (part.astype(jnp.float32).swapaxes(1, 2) for part in inputs)
    query = query * query.shape[-1] ** -0.5
    rows, heads, width, head_width = query.shape
    kv_heads = key.shape[1]

    def mix(queries: jax.Array, first: jax.Array | int) -> jax.Array:  # [rows, heads, count, -1]
        # Heads that share keys take them in one product, as if they were further queries.
        grouped = queries.reshape(rows, kv_heads, -1, head_width)
        scores = jnp.einsum("rhqd,rhkd->rhqk", grouped, key, precision="highest")
        is_token = jnp.arange(width) < lengths[:, None]
        scores = scores + jnp.where(is_token, 0.0, -1e30)[:, None, None, :]
        if causal:
            places = jnp.tile(first + jnp.arange(queries.shape[2]), heads // kv_heads)
            scores = scores + jnp.where(jnp.arange(width) <= places[:, None], 0.0, -1e30)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        mixed = jnp.einsum("rhqk,rhkd->rhqd", weights, value, precision="highest")
        return (mixed / weights.sum(-1, keepdims=True)).reshape(queries.shape)

    if width <= _WIDEST_WHOLE_BAND:
        return mix(query, 0).swapaxes(1, 2).astype(inputs[0].dtype)
    # Only one block's scores exist at a time; the backward pass computes them again.
    padded = jnp.pad(query, ((0, 0), (0, 0), (0, -width % _QUERIES_IN_BLOCK), (0, 0)))
    blocks = jnp.moveaxis(padded.reshape(rows, heads, -1, _QUERIES_IN_BLOCK, head_width), 2, 0)
    firsts = jnp.arange(0, width, _QUERIES_IN_BLOCK)
    mix_again = jax.checkpoint(mix, prevent_cse=False)
    mixed = jax.lax.map(lambda block: mix_again(*block), (blocks, firsts))
    mixed = jnp.moveaxis(mixed, 0, 2).reshape(padded.shape)[:, :, :width]
    return mixed.swapaxes(1, 2).astype(inputs[0].dtype)
