"""Scores predictors and rules on the test questions, with 95% intervals."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.stats

from criticr_jax.evaluation.intervals import Estimate, jackknife
from criticr_jax.stopping.replay import Outcome


def correlate(
    predicted: np.ndarray, actual: np.ndarray, questions: np.ndarray
) -> dict[str, Estimate | None]:
    """Pearson's r and Kendall's tau-b, over all rows whose target is known."""
    known = np.isfinite(actual)
    predicted, actual = predicted[known], actual[known]

    def estimate(correlation: Any) -> Estimate | None:
        def over(kept: np.ndarray) -> float:
            sides = predicted[kept], actual[kept]
            varies = kept.any() and all(np.ptp(side) > 1e-9 for side in sides)
            return correlation(*sides).statistic if varies else math.nan

        found = jackknife(over, questions[known])
        if found and found["low"] is not None and found["high"] is not None:
            found["low"], found["high"] = max(found["low"], -1.0), min(found["high"], 1.0)
        return found

    return {"r": estimate(scipy.stats.pearsonr), "tau": estimate(scipy.stats.kendalltau)}


def score_outcome(outcome: Outcome, natural: Outcome, caps: Sequence[Outcome]) -> dict[str, Any]:
    """`caps` go from the lowest up. Mixing two of them by lot gives any cost between theirs."""
    questions = np.arange(len(natural.f1))

    def share(measure: str, kept: np.ndarray, of: Outcome = outcome) -> float:
        whole = getattr(natural, measure)[kept].sum()
        return getattr(of, measure)[kept].sum() / whole if whole else math.nan

    def over_cap(measure: str, kept: np.ndarray) -> float:
        # A cap's probe can make it dearer than the natural run, and nobody would then use it.
        cheaper = [cap for cap in caps if share(measure, kept, cap) < 1]
        spent, scored = ([share(m, kept, c) for c in (*cheaper, natural)] for m in (measure, "f1"))
        return share("f1", kept) - np.interp(share(measure, kept), spent, scored)

    return {
        "loops_saved": jackknife(lambda kept: 1 - share("loops", kept), questions),
        "cost_saved": jackknife(lambda kept: 1 - share("cost", kept), questions),
        "f1_kept": jackknife(lambda kept: share("f1", kept), questions),
        "over_cap_at_equal_cost": jackknife(lambda kept: over_cap("cost", kept), questions),
        "over_cap_at_equal_loops": jackknife(lambda kept: over_cap("loops", kept), questions),
    }
