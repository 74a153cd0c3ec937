"""What a ranked list says about its query, with no relevance labels. NaN where undefined."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

PAIRED_PASSAGES = 50
_PERSISTENCE, _RBO_DEPTH = 0.99, 1000
_LEAST_RANGE = 1e-12

_DEPTHS = np.arange(1, _RBO_DEPTH + 1)
_WEIGHTS = _PERSISTENCE ** (_DEPTHS - 1)
_SHARED_FROM: list[float] = (np.cumsum((_WEIGHTS / _DEPTHS)[::-1])[::-1] / _WEIGHTS.sum()).tolist()
"""What an item adds that both lists hold from this rank on."""


def rank_biased_overlap(first: Sequence[Hashable], second: Sequence[Hashable], cut: int) -> float:
    """Not extrapolated, so two equal lists of 20 score 0.42."""
    ranks, others = (
        {name: rank for rank, name in reversed(list(enumerate(names[:cut])))}
        for names in (first, second)
    )
    return sum(
        _SHARED_FROM[max(rank, others[name])] for name, rank in ranks.items() if name in others
    )


def query_commitment(scores: np.ndarray, greatest_idf: float) -> float:
    """NQC: the spread of the scores, times the rarity of the query's rarest word."""
    return float(np.var(scores, dtype=np.float64)) * greatest_idf if len(scores) else math.nan


def pair_ratio(
    vectors: np.ndarray,  # float [hits, dimensions]
    scores: np.ndarray,  # float [hits]
) -> float:
    """A-Pair-Ratio: how much more alike the top passages are than those further down."""
    if not (count := min(PAIRED_PASSAGES, len(vectors))):
        return math.nan
    vectors, scores = vectors[:count].astype(np.float64), scores[:count].astype(np.float64)
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _LEAST_RANGE)
    # S (s sT) is the outer product of S s and s, so a block's mean is a product of two means.
    weighed = units @ (units.T @ scores)
    top, rest = slice(math.ceil(count / 10)), slice(count // 5, None)
    below = weighed[rest].mean() * scores[rest].mean()
    return float(weighed[top].mean() * scores[top].mean() / below) if below else math.nan


def dense_tightness(
    query: np.ndarray,  # float [dimensions]
    vectors: np.ndarray,  # float [k, dimensions]
) -> float:
    """Dense-QPP: minus the log volume of the box around the query and its passages."""
    if not len(vectors):
        return math.nan
    ranges = np.ptp(np.vstack([query, vectors]).astype(np.float64), axis=0)
    return float(-np.log(np.maximum(ranges, _LEAST_RANGE)).sum())
