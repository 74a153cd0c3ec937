"""Batches of pairs for the contrastive loss."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import grain
import numpy as np

from criticr_jax.models.packing import Stream
from criticr_jax.models.runtime import Compute
from criticr_jax.training.examples import Examples
from criticr_jax.training.mesh import Placement
from criticr_jax.training.streams import StreamPacker, even_batches


class Batch(NamedTuple):
    """Each field is split by row over the devices. Indices point into all streams' vectors."""

    streams: Stream  # stacked on a leading axis
    queries: Any  # int32 [batch]
    positives: Any  # int32 [batch]
    negatives: Any  # int32 [batch, most negatives]
    is_query: Any  # bool [batch]; False where the batch is padded
    competes: Any  # bool [batch, batch]: whether positive j is in query i's softmax
    is_negative: Any  # bool [batch, most negatives]


def shuffled_batches(
    examples: Examples, rows: np.ndarray, size: int, epochs: int, seed: int
) -> list[np.ndarray]:
    lengths = np.pad(examples.tokens.lengths, (0, 1))  # a missing negative, -1, counts 0
    tokens = lengths[examples.queries] + lengths[examples.positives]
    tokens += lengths[examples.negatives].sum(1)
    return even_batches(tokens, rows, size, epochs, seed)


def ordered_batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[at : at + size] for at in range(0, len(rows), size)]


def pack_batches(
    examples: Examples,
    schedule: Sequence[np.ndarray],
    placement: Placement,
    tokens_per_chunk: int,
    compute: Compute,
) -> grain.MapDataset[Batch]:
    """This process's rows of each step's batch, packed when they are read."""
    if not schedule:
        return grain.MapDataset.source([])
    devices = placement.devices
    size = -(-max(map(len, schedule)) // devices) * devices
    texts_of = functools.partial(texts_in, examples)
    packer = StreamPacker(examples.tokens, texts_of, schedule, placement, tokens_per_chunk, compute)
    own_rows = placement.own_rows(size)

    def pack_batch(rows: np.ndarray) -> Batch:
        streams, texts = packer(rows)
        vector_of = {text: place for place, text in enumerate(texts.ravel().tolist())}
        locate = np.vectorize((vector_of | {-1: 0}).__getitem__, otypes=[np.int32])
        is_query, rows = np.arange(size) < len(rows), np.resize(rows, size)
        negatives = examples.negatives[rows[own_rows]]
        return Batch(
            streams=streams,
            queries=locate(examples.queries[rows[own_rows]]),
            positives=locate(examples.positives[rows[own_rows]]),
            negatives=locate(negatives),
            is_query=is_query[own_rows],
            competes=_competitors(examples, rows, is_query, own_rows),
            is_negative=negatives >= 0,
        )

    return grain.MapDataset.source(schedule).map(pack_batch)


def texts_in(examples: Examples, rows: np.ndarray) -> np.ndarray:
    """A text that the batch repeats is encoded once."""
    used = [examples.queries[rows], examples.positives[rows], examples.negatives[rows].ravel()]
    return np.setdiff1d(np.concatenate(used), [-1])


def _competitors(
    examples: Examples, rows: np.ndarray, is_query: np.ndarray, own: slice
) -> np.ndarray:  # bool [own rows, batch]
    columns_of = collections.defaultdict(list)
    for column, text in enumerate(examples.positives[rows].tolist()):
        columns_of[text].append(column)
    competes = np.tile(is_query, (own.stop - own.start, 1))
    for row, query in enumerate(examples.queries[rows[own]].tolist()):
        for text in examples.known_positives[query]:
            competes[row, columns_of.get(text, [])] = False
        competes[row, own.start + row] = True
    return competes
