"""Finds the least effort at which ScaNN meets a recall target, against exact search."""

import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from criticr_jax.data.storage import local_copy
from criticr_jax.retrieval import scann_parts
from criticr_jax.retrieval.approximate import Effort, Tuning, search_part
from criticr_jax.retrieval.exact import ExactSearch
from criticr_jax.retrieval.rankings import BestRows, Ranking
from criticr_jax.retrieval.shards import VectorShards

logger = logging.getLogger(__name__)

TUNED_DEPTHS = (1, 3, 10, 30, 100)
# Deeper than any tuned depth, so that passages tied with the k-th are known.
_TRUE_DEPTH = 128
# The target must hold with this many standard errors to spare, so that it holds on new queries.
_STANDARD_ERRORS = 2.5
_MOST_REORDERED = 20_000
# Measured: scoring one candidate again costs as much as scanning this many rows of a leaf.
_LEAF_ROWS_PER_REORDERED = 50
# Of the time spent in leaves. Vectors that quantise badly do best with the larger.
_REORDERING_SHARES = (0.15, 1.0)
_Key = tuple[int, float]
"""A ladder's depth and share."""


def tune_scann(
    shards: VectorShards, spans: list[range], queries: np.ndarray, target: float
) -> list[Tuning]:
    """Tunes on half of the queries, and checks and measures recall on the other half."""
    logger.info("Tuning ScaNN against exact search.")
    truth = ExactSearch(shards, stream=True)(queries, _TRUE_DEPTH)
    leaves = scann_parts.leaf_count(spans)
    # SOAR puts each row in two leaves.
    leaf_cost = 2 * len(spans[0]) / leaves / _LEAF_ROWS_PER_REORDERED
    ladders = {
        (k, share): _ladder(k, leaves, share * leaf_cost)
        for k, share in itertools.product(TUNED_DEPTHS, _REORDERING_SHARES)
    }

    def cost(key: _Key) -> float:
        effort, is_last = ladders[key][low[key]], low[key] == len(ladders[key]) - 1
        # A ladder that never met the target ends there too.
        return math.inf if is_last else effort["leaves"] * leaf_cost + effort["reorder"]

    with local_copy(shards.folder / scann_parts.FOLDER) as folder:

        def measure(half: slice, rungs: dict[_Key, int]) -> dict[_Key, np.ndarray]:
            """All ladders at once, since each call loads every part."""
            efforts = [ladders[key][rung] for key, rung in rungs.items()]
            recalls = _recalls(folder, spans, efforts, queries[half], truth[half])
            return dict(zip(rungs, recalls, strict=True))

        low, high = dict.fromkeys(ladders, 0), {key: len(ladders[key]) - 1 for key in ladders}
        while middles := {key: (low[key] + high[key]) // 2 for key in low if low[key] < high[key]}:
            for key, recalls in measure(np.s_[0::2], middles).items():
                if _lower_bound(recalls) >= target:
                    high[key] = middles[key]
                else:
                    low[key] = middles[key] + 1
        cheapest = (min((key for key in low if key[0] == k), key=cost) for k in TUNED_DEPTHS)
        chosen = {key: low[key] for key in cheapest}
        measured: dict[_Key, float] = {}
        unchecked = dict(chosen)
        # A lucky first half must not leave the index short of its target.
        while unchecked:
            measured |= {key: float(r.mean()) for key, r in measure(np.s_[1::2], unchecked).items()}
            unchecked = {
                key: rung + 1
                for key, rung in unchecked.items()
                if measured[key] < target and rung + 1 < len(ladders[key])
            }
            chosen |= unchecked
    tunings = [Tuning(**ladders[key][rung], recall=measured[key]) for key, rung in chosen.items()]
    if (least := min(tuning["recall"] for tuning in tunings)) < target:
        logger.warning("ScaNN's recall is as low as %.3f. --kind exact misses nothing.", least)
    return tunings


def _ladder(k: int, most_leaves: int, reordered_per_leaf: float) -> list[Effort]:
    """Efforts in rising order."""
    ladder, leaves, reorder = [], 1, 12 + 3 * k
    while reorder <= _MOST_REORDERED:
        ladder.append(Effort(k=k, leaves=leaves, reorder=reorder))
        more = min(most_leaves, math.ceil(leaves * 1.08)) - leaves
        leaves += more
        reorder += math.ceil(reordered_per_leaf * more) or reorder
    return ladder


def _recalls(
    folder: Path,
    spans: list[range],
    efforts: Sequence[Effort],
    queries: np.ndarray,
    truth: Sequence[Ranking],
) -> list[np.ndarray]:
    """Each query's recall at each effort, with one part in memory at a time."""
    found = [BestRows(len(queries), effort["k"]) for effort in efforts]
    for span in spans:
        part = scann_parts.load_part(folder / scann_parts.part_name(span))
        for best, effort in zip(found, efforts, strict=True):
            best.add(span.start, *search_part(part, queries, effort))
        del part
    return [
        np.array([_recall(*both, effort["k"]) for both in zip(best.rankings(), truth, strict=True)])
        for best, effort in zip(found, efforts, strict=True)
    ]


def _recall(found: Ranking, true: Ranking, k: int) -> float:
    rows, scores = true
    floor = scores[k - 1] - 1e-6 * max(1, abs(scores[k - 1]))
    return len(set(found[0].tolist()).intersection(rows[scores >= floor].tolist())) / k


def _lower_bound(recalls: np.ndarray) -> float:
    return float(recalls.mean() - _STANDARD_ERRORS * recalls.std() / math.sqrt(len(recalls)))
