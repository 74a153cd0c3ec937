"""What is read off the encoder: a text's vector, a pair's score, or an answer span.

Each head returns one row for each row of the stream.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from criticr_jax.models.encoder import Encoder
from criticr_jax.models.layers import ACTIVATIONS, Linear, unit_length
from criticr_jax.models.operations import XlaOperations
from criticr_jax.models.packing import Stream
from criticr_jax.models.settings import Pooling

DENSE_ACTIVATIONS = {
    "Identity": lambda x: x,
    "Tanh": jnp.tanh,
    "ReLU": ACTIVATIONS["relu"],
    "GELU": ACTIVATIONS["gelu"],
}
_LONGEST_ANSWER = 12


class Dense(nnx.Module):
    def __init__(self, linear: Linear, activation: str) -> None:
        self.linear, self.activation = linear, activation

    def __call__(self, vectors: jax.Array) -> jax.Array:
        return DENSE_ACTIVATIONS[self.activation](self.linear(vectors))


class EmbeddingModel(nnx.Module):
    def __init__(
        self, encoder: Encoder, pooling: Pooling, dense: Sequence[Dense], normalize: bool
    ) -> None:
        self.encoder, self.pooling, self.normalize = encoder, pooling, normalize
        self.dense = nnx.List(dense)

    def __call__(
        self, stream: Stream, dropout_seed: jax.Array | None = None, *, remat: bool = False
    ) -> jax.Array:  # float32 [rows, dimensions]
        states = self.encoder(stream, dropout_seed, remat=remat)
        vectors = _pool(states, self.encoder.bind_operations(stream), self.pooling)
        for dense in self.dense:
            vectors = dense(vectors)
        return unit_length(vectors) if self.normalize else vectors


class PairScorer(nnx.Module):
    """A cross-encoder, with one output or several."""

    def __init__(self, encoder: Encoder, pooler: Linear, output: Linear) -> None:
        self.encoder, self.pooler, self.output = encoder, pooler, output

    def __call__(
        self, stream: Stream, *, remat: bool = False
    ) -> jax.Array:  # float32 [rows, outputs]
        states = self.encoder(stream, pairs=True, remat=remat)
        first = self.encoder.bind_operations(stream).sum_by_text(states, stream.positions == 0)
        return self.output(jnp.tanh(self.pooler(first)))


class SpanReader(nnx.Module):
    """Finds the span of a pair's second text that best answers its first."""

    def __init__(self, encoder: Encoder, output: Linear) -> None:
        self.encoder, self.output = encoder, output

    def __call__(self, stream: Stream) -> jax.Array:  # float32 [rows, 3]: first, last, score
        return _find_best_spans(self.output(self.encoder(stream, pairs=True)), stream)


def _pool(
    states: jax.Array,  # [tokens, features]
    operations: XlaOperations,
    mode: Pooling,
) -> jax.Array:  # float32 [rows, features]; a low temperature would magnify bfloat16's rounding
    stream = operations.stream
    position, row_count = stream.positions, len(stream.lengths)
    first, end = map(stream.broadcast_rows, (stream.leading, stream.lengths))
    pooled = (position >= first) & (position < end)
    if mode == "max":
        candidates = jnp.where(pooled[:, None], states.astype(jnp.float32), -jnp.inf)
        maxima = jax.ops.segment_max(candidates, stream.token_rows, row_count)
        return jnp.where(stream.lengths[:, None] > 0, maxima, 0)
    weights = {
        "cls": position == first,
        "lasttoken": position == end - 1,
        "weightedmean": pooled * (position + 1),
    }.get(mode, pooled).astype(jnp.int32)
    total = jnp.maximum(jax.ops.segment_sum(weights, stream.token_rows, row_count), 1)[:, None]
    divisor = jnp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total
    return operations.sum_by_text(states, weights) / divisor


def _find_best_spans(
    logits: jax.Array,  # float32 [tokens, 2]
    stream: Stream,
) -> jax.Array:
    position, row_count = stream.positions, len(stream.lengths)
    first, end = map(stream.broadcast_rows, (stream.leading, stream.lengths))
    extras = jnp.arange(_LONGEST_ANSWER)
    inside = (position >= first)[:, None] & (position[:, None] + extras < end[:, None] - 1)
    ends = logits[:, 1].at[jnp.arange(len(logits))[:, None] + extras].get(mode="clip")
    scores = jnp.where(inside, logits[:, :1] + ends, -jnp.inf)
    token_scores = scores.max(-1)
    best = jax.ops.segment_max(token_scores, stream.token_rows, row_count)
    # Of spans with equal scores, the earliest and then the shortest.
    spans = position * _LONGEST_ANSWER + scores.argmax(-1)
    spans = jnp.where(token_scores == stream.broadcast_rows(best), spans, jnp.iinfo(jnp.int32).max)
    start, extra = jnp.divmod(
        jax.ops.segment_min(spans, stream.token_rows, row_count), _LONGEST_ANSWER
    )
    return jnp.stack([start, start + extra, best], axis=-1)
