"""Exact inner-product search in JAX. Scores are float32, and a tie goes to the earlier row."""

import collections
import functools
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from criticr_jax.models.machine import find_machine
from criticr_jax.models.runtime import compile_function
from criticr_jax.retrieval import pruning
from criticr_jax.retrieval.rankings import BestRows, Ranking
from criticr_jax.retrieval.shards import VectorShards
from criticr_jax.retrieval.sizing import fits_on_devices, sketch_bytes

_GROUP = 128
_QUERY_COUNTS = (1, 16, 64, 256)
_FEWEST_KEPT = 16
_SHIFTED_EXPONENT = 14
_WARM_DEPTHS = (16, 32, 64, 128)
# Sketching costs about as much as scanning for this many, so a few searches are better off without.
_QUERIES_BEFORE_PRUNING = 256
# Vectors that no bound separates must not pay for a try at every search.
_SCANS_AFTER_FAILURE = 8


class ExactSearch:
    """Deals blocks of vectors to this host's devices. If they do not fit, it streams them."""

    def __init__(self, shards: VectorShards, *, stream: bool | None = None) -> None:
        self._shards, self._devices = shards, jax.local_devices()
        most_rows = 2**16 if jax.default_backend() == "cpu" else 2**28 // shards.dimensions
        groups = -(-shards.rows // _GROUP)
        self._block_rows = -(-groups // -(-shards.rows // min(most_rows, 2**19))) * _GROUP
        machine = find_machine()
        stream = not fits_on_devices(shards.bytes, machine) if stream is None else stream
        self._resident = None if stream else list(self._read_blocks())
        sketches = sketch_bytes(shards.rows, shards.dimensions, shards.bytes, machine)
        self._prunes = bool(sketches) and not stream
        self._pruned: pruning.PrunedSearch | None = None
        self._scanned, self._sketching = 0, threading.Lock()
        self._scans_due = collections.Counter[tuple[int, int]]()

    def __call__(self, queries: np.ndarray, k: int) -> list[Ranking]:
        k = min(k, self._shards.rows)
        if not self._prunes:
            return self._scan(queries, k)
        found: list[Ranking] = []
        for batch in _padded_batches(queries):
            count = min(len(batch), len(queries) - len(found))
            found += self._prune(batch, count, k) or self._scan(batch[:count], k)
        return found

    def warm_up(self) -> None:
        """Compiles every program for a k of up to 128."""
        ones = np.ones((_QUERY_COUNTS[-1], self._shards.dimensions), np.float32)
        blocks = itertools.islice(self._resident or self._read_blocks(), len(self._devices))
        for (_, block), count, k in itertools.product(blocks, _QUERY_COUNTS, _WARM_DEPTHS):
            batch = jax.device_put(ones[:count], block.device)
            _compiled_top()(batch, block, np.int32(0), min(k, self._block_rows))
        if self._prunes:
            for count in _QUERY_COUNTS:
                self._sketched()(ones[:count], 1, 1)

    def _prune(self, batch: np.ndarray, count: int, k: int) -> list[Ranking] | None:
        if not pruning.can_pay(self._shards.rows, count, k):
            return None
        if not self._pruned and self._scanned < _QUERIES_BEFORE_PRUNING:
            self._scanned += max(count, pruning.FEWEST_QUERIES_PAID)
            return None
        if self._scans_due[kind := (len(batch), k)] > 0:
            self._scans_due[kind] -= 1
            return None
        if (found := self._sketched()(batch, count, k)) is None:
            self._scans_due[kind] = _SCANS_AFTER_FAILURE
        return found

    def _sketched(self) -> pruning.PrunedSearch:
        with self._sketching:
            if self._pruned is None:
                blocks = [(start, np.asarray(block)) for start, block in self._resident or ()]
                self._pruned = pruning.PrunedSearch(blocks, self._shards.rows)
            return self._pruned

    def _scan(self, queries: np.ndarray, k: int) -> list[Ranking]:
        # Rounding both sizes up keeps the number of compiles small.
        kept = min(max(_FEWEST_KEPT, 1 << (k - 1).bit_length()), self._block_rows)
        batches_on = functools.cache(functools.partial(jax.device_put, [*_padded_batches(queries)]))
        best = BestRows(len(queries), k)
        running: collections.deque[tuple[int, list[Any]]] = collections.deque()

        def merge_oldest() -> None:
            start, found = running.popleft()
            parts = zip(*jax.device_get(found), strict=True)
            scores, rows = (np.concatenate(part)[: len(queries)] for part in parts)
            best.add(start, rows, scores)

        for start, block in self._resident or self._read_blocks():
            filled = np.int32(min(self._shards.rows - start, self._block_rows))
            batches = batches_on(block.device)
            running.append((start, [_compiled_top()(b, block, filled, kept) for b in batches]))
            # Every device stays busy while the next block is read and the last is merged.
            if len(running) > len(self._devices):
                merge_oldest()
        while running:
            merge_oldest()
        return best.rankings()

    def _read_blocks(self) -> Iterator[tuple[int, jax.Array]]:
        for number, start in enumerate(range(0, self._shards.rows, self._block_rows)):
            block = self._shards.read(start, start + self._block_rows)
            yield start, jax.device_put(block, self._devices[number % len(self._devices)])


def _padded_batches(queries: np.ndarray) -> Iterator[np.ndarray]:
    *_, medium, largest = _QUERY_COUNTS
    while len(queries):
        # A CPU pays for each padded query; an accelerator pays more for each pass over the block.
        in_steps = jax.default_backend() == "cpu" and len(queries) <= largest - medium
        batch, queries = np.split(queries, [medium if in_steps else largest])
        size = next(count for count in _QUERY_COUNTS if count >= len(batch))
        yield np.pad(batch, ((0, size - len(batch)), (0, 0)))


def _top(
    queries: jax.Array,  # float32 [queries, dimensions]
    block: jax.Array,  # float [rows, dimensions]
    filled: jax.Array,  # int32 []: the rows after these are padding
    k: int,
) -> tuple[jax.Array, jax.Array]:  # scores and rows, each [queries, k]
    if block.dtype == jnp.float16 and jax.default_backend() == "gpu":
        scores = half_precision_scores(queries, block)
    else:
        scores = jnp.einsum("qd,rd->qr", queries, block.astype(jnp.float32), precision="highest")
    scores = jnp.where(jnp.arange(len(block)) < filled, scores, -jnp.inf)
    scores = scores.reshape(len(queries), -1, _GROUP)
    # The k best scores lie in the k groups of highest maximum, which are far cheaper to rank.
    # top_k prefers the earlier of equals, so sorting the groups keeps the rule for ties.
    groups = jnp.sort(jax.lax.top_k(scores.max(-1), min(k, scores.shape[1]))[1])
    candidates = jnp.take_along_axis(scores, groups[..., None], axis=1).reshape(len(queries), -1)
    best, places = jax.lax.top_k(candidates, k)
    return best, jnp.take_along_axis(groups, places // _GROUP, axis=1) * _GROUP + places % _GROUP


def half_precision_scores(queries: jax.Array, block: jax.Array) -> jax.Array:
    """Float32 scores from a GPU's float16 units, as the sum of two halves of each query."""
    # A power of two that lifts the second half clear of float16's smallest numbers.
    shifts = _SHIFTED_EXPONENT - jnp.frexp(jnp.abs(queries).max(1, keepdims=True))[1]
    shifted = jnp.ldexp(queries, shifts)
    # XLA may drop a plain cast there and back.
    first = jax.lax.reduce_precision(shifted, exponent_bits=5, mantissa_bits=10)
    halves = jnp.stack([first, shifted - first]).astype(jnp.float16)
    scores = jnp.einsum("hqd,rd->hqr", halves, block, preferred_element_type=jnp.float32)
    return (scores[0] + scores[1]) * jnp.ldexp(jnp.float32(1), -shifts)


@functools.cache
def _compiled_top() -> Any:
    return compile_function(_top, static_argnums=3)
