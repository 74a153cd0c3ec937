"""Tests on held-out questions that a rule keeps a share of the agent's F1.

Rules are tested in an order that is fixed beforehand, up to the first that fails. The chance that
any of those that passed misses the target is then at most that of a single test.
"""

import itertools
import math
from collections.abc import Iterable

import numpy as np

_DRAWS, _STEPS = 10_000, 10_000


def count_passed(margins_of_each_rule: Iterable[np.ndarray], keep: float, confidence: float) -> int:
    passes = (holds(margins, keep, confidence) for margins in margins_of_each_rule)
    return len(list(itertools.takewhile(bool, passes)))


def holds(
    margins: np.ndarray,  # float [questions]: F1 when stopped, less `keep` times the natural F1
    keep: float,
    confidence: float,
) -> bool:
    """Gaffke's test of a positive mean.

    A rule's losses are rare and large, so a normal approximation would pass it whenever a sample
    happens to hold none. This test adds the worst possible question to the sample, and asks how
    often the mean stays positive under flat Dirichlet weights.
    """
    # Rounded down, since equal values can share one draw.
    steps = np.floor(np.append(margins, -keep) * _STEPS + 1e-6)
    values, counts = np.unique(steps, return_counts=True)
    weights = np.random.default_rng(0).standard_gamma(counts, (_DRAWS, len(counts)))
    return bool(np.mean(weights @ values > 0) >= confidence)


def fewest_questions(natural_f1: float, keep: float, confidence: float) -> float:
    """What even a rule that changes no answer needs in order to pass."""
    growth = math.log1p((1 - keep) * natural_f1 / keep)
    return -math.log(1 - confidence) / growth if growth else math.inf
