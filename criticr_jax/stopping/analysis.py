"""How answers change over a run's iterations."""

from typing import Any

import numpy as np

from criticr_jax.stopping.runs import Runs

# The middle bin holds the utilities that are about 0.
_UTILITY_EDGES = np.linspace(-1.05, 1.05, 22)


def analyze(runs: Runs) -> dict[str, Any]:
    datasets = np.array([run.dataset for run in runs.each])
    each, utility = np.arange(len(datasets)), runs.targets["utility"]

    def summarize(chosen: np.ndarray) -> dict[str, Any]:
        utilities = utility[chosen[runs.run_of]]
        return {
            "runs": int(chosen.sum()),
            "final_f1": runs.final_f1[chosen].mean(),
            "gain_over_first_probe": (runs.final_f1 - runs.quality[:, 0])[chosen].mean(),
            "mean_utility": utilities.mean() if len(utilities) else None,
            "mean_searches": runs.searches[chosen].mean(),
        }

    # A run that has ended keeps its last value, so that every point is a mean over the same runs.
    places = np.minimum(np.arange(runs.quality.shape[1]), runs.lengths[:, None])
    held = runs.quality[each[:, None], places]
    change = held[:, -1] - runs.quality[each, [run.first_answered for run in runs.each]]
    trends = {"improving": change > 0, "unchanged": change == 0, "worsening": change < 0}
    return {
        "all": summarize(each >= 0),
        "datasets": {name: summarize(datasets == name) for name in np.unique(datasets).tolist()},
        "utility_histogram": {
            "edges": _UTILITY_EDGES.round(2).tolist(),
            "counts": np.histogram(utility, _UTILITY_EDGES)[0].tolist(),
        },
        "curves": {
            name: {"runs": int(chosen.sum()), "quality": held[chosen].mean(0).tolist()}
            for name, chosen in trends.items()
            if chosen.any()
        },
    }
