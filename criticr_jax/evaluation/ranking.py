"""Measures of a ranked list against a question's gold passages."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence


def recall(ranked: Collection[str], gold: Collection[str]) -> float:
    return len(set(gold).intersection(ranked)) / max(1, len(set(gold)))


def reciprocal_rank(ranked: Sequence[str], gold: Collection[str]) -> float:
    return next((1 / rank for rank, found in enumerate(ranked, 1) if found in gold), 0.0)


def ndcg(ranked: Sequence[str], grades: Mapping[str, int], k: int) -> float:
    """As in trec_eval, a passage's gain is its grade."""

    def discounted(gains: Iterable[int]) -> float:
        return sum(max(gain, 0) / math.log2(rank + 1) for rank, gain in enumerate(gains, 1))

    ideal = discounted(sorted(grades.values(), reverse=True)[:k])
    return discounted(grades.get(found, 0) for found in ranked[:k]) / ideal if ideal else 0.0
