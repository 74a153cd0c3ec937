"""Decides every batch before the first step, so that one static shape can hold them all."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from criticr_jax.models.packing import Stream, StreamShape, pack
from criticr_jax.models.runtime import Compute
from criticr_jax.models.shapes import fit_bands, round_up
from criticr_jax.models.tokens import Tokens
from criticr_jax.training.mesh import Placement

TextsOf = Callable[[np.ndarray], np.ndarray]
"""From a batch's rows to its distinct texts."""


def even_batches(
    row_tokens: np.ndarray, rows: np.ndarray, size: int, epochs: int, seed: int
) -> list[np.ndarray]:
    """Reshuffles each epoch and drops its partial batch. Fewer rows than a batch make one.

    A batch draws one row at random from each quantile of length. All batches then have nearly
    the same number of tokens, so one shape holds them with little room to spare.
    """
    size, random = min(size, len(rows)), np.random.default_rng(seed)
    schedule: list[np.ndarray] = []
    for _ in range(epochs):
        kept = random.permutation(rows)[: len(rows) // size * size]
        quantiles = kept[np.argsort(row_tokens[kept], kind="stable")].reshape(size, -1)
        schedule.extend(random.permuted(quantiles, axis=1).T)
    return schedule


def most_tokens(tokens: Tokens, texts_of: TextsOf, schedule: Sequence[np.ndarray]) -> int:
    return max(int(tokens.lengths[texts_of(rows)].sum()) for rows in schedule)


class StreamPacker:
    """Deals each batch's texts to the devices' streams."""

    def __init__(
        self,
        tokens: Tokens,
        texts_of: TextsOf,
        schedule: Sequence[np.ndarray],
        placement: Placement,
        tokens_per_chunk: int,
        compute: Compute,
    ) -> None:
        self._tokens, self._texts_of, devices = tokens, texts_of, placement.devices
        most = most_tokens(tokens, texts_of, schedule)
        self._count = -(-most // (devices * tokens_per_chunk)) * devices
        self.own = placement.own_rows(self._count)
        """The streams that this process packs."""
        self._shape = self._shape_holding(schedule, compute)

    def __call__(self, rows: np.ndarray) -> tuple[Stream, np.ndarray]:
        """This process's streams, stacked, and the text in each row of every stream, or -1."""
        dealt = self._deal(rows)
        streams: list[Any] = [
            pack(self._tokens, own[own >= 0], self._shape) for own in dealt[self.own]
        ]
        texts = np.pad(dealt, ((0, 0), (0, self._shape.rows - dealt.shape[1])), constant_values=-1)
        return jax.tree.map(lambda *parts: np.stack(parts), *streams), texts

    def _deal(self, rows: np.ndarray) -> np.ndarray:  # int [streams, most]; -1 past a stream's end
        texts, count = self._texts_of(rows), self._count
        texts = texts[np.argsort(-self._tokens.lengths[texts], kind="stable")]
        rounds = np.pad(texts, (0, -len(texts) % count), constant_values=-1).reshape(-1, count)
        # Dealing back and forth keeps the streams' token counts close.
        rounds[1::2] = rounds[1::2, ::-1]
        return rounds.T

    def _shape_holding(self, schedule: Sequence[np.ndarray], compute: Compute) -> StreamShape:
        tokens, longest = 0, np.zeros(0, np.int32)
        for dealt in map(self._deal, schedule):
            lengths = np.where(dealt >= 0, self._tokens.lengths[dealt], 0)
            tokens, most = max(tokens, lengths.sum(1).max()), dealt.shape[1]
            longest = np.pad(longest, (0, max(0, most - len(longest))))
            longest[:most] = np.maximum(longest[:most], lengths.max(0))
        bands = () if compute.triton else fit_bands(longest)
        return StreamShape(int(round_up(np.array(tokens), 64)), len(longest), bands)
