"""Exact search on a CPU in half the arithmetic, by ruling rows out with an upper bound.

A vector's sketch is its first principal components, and then the length of the rest. By
Cauchy-Schwarz, the product of two sketches is at least the product of their vectors. Only rows
whose bound reaches a query's k-th best score so far are scored in full.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from criticr_jax.models.runtime import compile_function
from criticr_jax.retrieval.rankings import BestRows, Ranking
from criticr_jax.retrieval.sizing import sketch_width

# A part's bounds stay in the cache while they are compared.
_PARTS_OF_BLOCK = 4
_SAMPLED_ROWS = 8192
# Of a squared length. It raises every bound by far more than rounding can lower it.
_SLACK = 1e-3
_SEEDS_PER_HIT = 4
# Gathered rows are scored before they leave the cache.
_SCORED_AT_ONCE = 128
# Measured: a scan of fewer queries is bound by memory, and takes as long as one of this many.
FEWEST_QUERIES_PAID = 20
# Scoring a gathered row, and noting a row for later, each cost as much as scanning this many.
_COST_OF_SCORING, _COST_OF_NOTING = 130, 10
_ROWS_PER_HIT = 4000


def can_pay(rows: int, queries: int, k: int) -> bool:
    """The deeper a search reaches into a corpus, the fewer rows its k-th score rules out."""
    return rows * max(queries, FEWEST_QUERIES_PAID) >= _ROWS_PER_HIT * k * queries


class _Part(NamedTuple):
    start: int
    vectors: np.ndarray  # float [rows, dimensions]
    sketches: jax.Array  # float32 [rows and padding, width]
    rests: np.ndarray  # float32 [rows]: the sketches' last column


class _Candidates(NamedTuple):
    part: _Part
    owners: np.ndarray  # int [candidates], ascending: whose query each is
    rows: np.ndarray  # int [candidates], within the part
    bounds: np.ndarray  # float32 [candidates]

    def where(self, mask: np.ndarray) -> "_Candidates":
        return _Candidates(self.part, self.owners[mask], self.rows[mask], self.bounds[mask])


class PrunedSearch:
    def __init__(self, blocks: Sequence[tuple[int, np.ndarray]], rows: int) -> None:
        """`blocks` are of one size, each with its first row. Rows after `rows` are padding."""
        step = max(1, rows // _SAMPLED_ROWS)
        sample = np.concatenate([block[::step] for _, block in blocks]).astype(np.float64)
        directions = np.linalg.eigh(sample.T @ sample).eigenvectors.T[::-1]
        self._basis = jnp.asarray(directions[: sketch_width(len(directions)) - 1], jnp.float32)
        self._rows, self._parts = rows, []
        for first, block in blocks:
            for number, vectors in enumerate(np.split(block, _PARTS_OF_BLOCK)):
                if (start := first + number * len(vectors)) < rows:
                    sketches = _compiled(_sketch)(vectors, self._basis)
                    rests = np.asarray(sketches)[: rows - start, -1].copy()
                    self._parts.append(_Part(start, vectors[: rows - start], sketches, rests))

    def __call__(
        self,
        padded: np.ndarray,  # float32 [queries and padding, dimensions]
        count: int,
        k: int,
    ) -> list[Ranking] | None:
        """None where so few rows are ruled out that a scan is quicker."""
        queries, asked = padded[:count], _compiled(_sketch)(padded, self._basis)
        rests, best = np.asarray(asked)[:, -1], BestRows(count, k)
        scan_cost = self._rows * max(count, FEWEST_QUERIES_PAID)
        floors, cost = np.empty(0), 0
        noted: list[_Candidates] = []

        def score(candidates: _Candidates) -> np.ndarray:
            """Gives the raised floors."""
            part, owners, rows, _ = candidates
            scores = _scores(part, rows, queries, owners)
            if (kept := scores >= best.kth_scores[owners]).any():
                best.add_scattered(part.start, owners[kept], rows[kept], scores[kept])
            return np.maximum(floors, best.kth_scores)

        for part, bounds in self._bounds(asked, count):
            if not noted:
                floors = _first_floors(part, bounds, queries, k)
            places = np.flatnonzero(bounds >= floors[:, None])
            if (cost := cost + _COST_OF_NOTING * len(places)) > scan_cost:
                return None
            owners, rows = np.divmod(places, bounds.shape[1])
            found = _Candidates(part, owners, rows, bounds[owners, rows])
            # Likely hits raise the floors now. By the end, those rule out most of the others.
            likely = found.bounds - rests[owners] * part.rests[rows] >= floors[owners]
            if (cost := cost + _COST_OF_SCORING * int(likely.sum())) > scan_cost:
                return None
            floors = score(found.where(likely))
            noted.append(found.where(~likely))
        left = [some.where(some.bounds >= floors[some.owners]) for some in noted]
        if _COST_OF_SCORING * sum(len(some.rows) for some in left) > scan_cost:
            return None
        for some in left:
            score(some)
        return best.rankings()

    def _bounds(self, asked: jax.Array, count: int) -> Iterator[tuple[_Part, np.ndarray]]:
        """The next part's are computed while these are read."""
        started = (_compiled(_products)(asked, part.sketches) for part in self._parts)
        coming = next(started)
        for part in self._parts:
            bounds, coming = coming, next(started, None)
            yield part, np.asarray(bounds)[:count, : len(part.vectors)]


def _first_floors(part: _Part, bounds: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """The k-th best score among a few promising rows: the best of each strip of the part."""
    strips = min(_SEEDS_PER_HIT * k, bounds.shape[1])
    if strips < k:
        return np.full(len(queries), -np.inf, np.float32)
    length = bounds.shape[1] // strips
    rows = bounds[:, : strips * length].reshape(len(queries), strips, length).argmax(-1)
    rows += np.arange(strips) * length
    scores = _scores(part, rows.ravel(), queries, np.arange(len(queries)).repeat(strips))
    return np.sort(scores.reshape(rows.shape))[:, -k]


def _scores(part: _Part, rows: np.ndarray, queries: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Row by row, so that equal vectors get equal scores wherever they lie."""
    scores = np.empty(len(rows), np.float32)
    for start in range(0, len(rows), _SCORED_AT_ONCE):
        some = slice(start, start + _SCORED_AT_ONCE)
        vectors = part.vectors.take(rows[some], 0).astype(np.float32, copy=False)
        scores[some] = np.einsum("nd,nd->n", vectors, queries.take(owners[some], 0))
    return scores


def _products(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.inner(left, right, precision="highest")


def _sketch(vectors: jax.Array, basis: jax.Array) -> jax.Array:
    wide = vectors.astype(jnp.float32)
    first = _products(wide, basis)
    rest = (1 + _SLACK) * jnp.square(wide).sum(1) - jnp.square(first).sum(1)
    return jnp.column_stack([first, jnp.sqrt(jnp.maximum(rest, 0))])


@functools.cache
def _compiled(function: Any) -> Any:
    return compile_function(function)
