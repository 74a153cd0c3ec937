"""Intervals over questions: a bootstrap for means by data set, and a jackknife for the rest."""

import collections
from collections.abc import Callable, Mapping
from typing import TypedDict

import numpy as np

Scores = Mapping[tuple[str, str], float]
"""One measure for each (data set, question id)."""

FEWEST_QUESTIONS = 10
_RESAMPLES = 2000
_GROUPS, _STUDENT_95 = 20, 2.093


class Estimate(TypedDict):
    mean: float
    low: float | None
    high: float | None
    """The ends of the 95% interval; None with too few questions to give one."""


def by_dataset(scores: Scores) -> dict[str, np.ndarray]:
    groups = collections.defaultdict(list)
    # Sorted, since questions finish in any order and a result should not depend on it.
    for (dataset, _), value in sorted(scores.items()):
        groups[dataset].append(value)
    return {dataset: np.array(values, float) for dataset, values in groups.items()}


def estimate(scores: Scores) -> Estimate:
    """Every data set weighs the same, whatever its size."""
    return _estimate(list(by_dataset(scores).values()))


def estimate_each(scores: Scores) -> dict[str, Estimate]:
    return {dataset: _estimate([values]) for dataset, values in by_dataset(scores).items()}


def _estimate(groups: list[np.ndarray]) -> Estimate:
    mean = float(np.mean([values.mean() for values in groups]))
    if min(map(len, groups)) < FEWEST_QUESTIONS:
        return Estimate(mean=mean, low=None, high=None)
    random = np.random.default_rng(0)
    resampled = []
    for values in groups:
        # Scores take few distinct values, so drawing their counts is the cheap way to resample.
        distinct, counts = np.unique(values, return_counts=True)
        draws = random.multinomial(len(values), counts / len(values), _RESAMPLES)
        resampled.append(draws @ distinct / len(values))
    low, high = np.quantile(np.mean(resampled, axis=0), [0.025, 0.975])
    return Estimate(mean=mean, low=float(low), high=float(high))


def jackknife(statistic: Callable[[np.ndarray], float], questions: np.ndarray) -> Estimate | None:
    """For any smooth statistic of the rows that a mask keeps. None where it is undefined.

    Each of 20 groups of whole questions is left out in turn.
    """
    if not np.isfinite(value := float(statistic(np.ones(len(questions), bool)))):
        return None
    numbers = np.unique(questions, return_inverse=True)[1]
    if numbers.max() + 1 >= _GROUPS:
        others = [statistic(numbers % _GROUPS != group) for group in range(_GROUPS)]
        if np.isfinite(reach := float(_STUDENT_95 * np.std(others) * np.sqrt(_GROUPS - 1))):
            return Estimate(mean=value, low=value - reach, high=value + reach)
    return Estimate(mean=value, low=None, high=None)


def paired_differences(scores: Scores, baseline: Scores) -> Scores:
    return {key: value - baseline[key] for key, value in scores.items()}
