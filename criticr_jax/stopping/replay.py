"""Applies a rule to saved runs, and charges it for every probe and prediction that it would use."""

import dataclasses
from typing import NamedTuple

import numpy as np

from criticr_jax.stopping.rules import Predictions, Rule, decide, is_consulted
from criticr_jax.stopping.runs import Runs


class Outcome(NamedTuple):
    """Each is float [questions]: the mean over a question's runs."""

    f1: np.ndarray
    loops: np.ndarray
    cost: np.ndarray

    def margins(self, natural: "Outcome", keep: float) -> np.ndarray:
        return self.f1 - keep * natural.f1

    def cost_saved(self, natural: "Outcome") -> float:
        return 1 - self.cost.sum() / natural.cost.sum() if natural.cost.any() else 0.0

    def loops_saved(self, natural: "Outcome") -> float:
        return 1 - self.loops.sum() / natural.loops.sum() if natural.loops.any() else 0.0


@dataclasses.dataclass(frozen=True)
class Replay:
    runs: Runs
    predicted: Predictions = dataclasses.field(default_factory=dict)
    prediction_cost: np.ndarray | float = 0.0  # [runs, iterations]
    reads_probes: bool = False

    def decisions(self, rule: Rule) -> tuple[np.ndarray, np.ndarray]:
        return decide(rule, self.predicted, self._consulted(rule))

    def __call__(self, rule: Rule | None) -> Outcome:
        """With no rule, the natural runs. A rollback refunds nothing."""
        runs = self.runs
        if rule is None:
            return self._by_question(runs.final_f1, runs.searches, runs.natural_cost)
        stop, source = self.decisions(rule)
        each, stops = np.arange(len(stop)), stop > 0
        reached = np.arange(runs.quality.shape[1]) <= np.where(stops, stop, runs.lengths)[:, None]
        cost = np.where(stops, runs.cost[each, stop], runs.natural_cost)
        cost += np.sum(self.prediction_cost * (self._consulted(rule) & reached[:, 1:]), axis=1)
        if self.reads_probes:
            cost += runs.probe_cost.sum(1, where=reached)
        else:
            cost += stops * runs.probe_cost[each, source]
        f1 = np.where(stops, runs.quality[each, source], runs.final_f1)
        return self._by_question(f1, np.where(stops, stop, runs.searches), cost)

    def _consulted(self, rule: Rule) -> np.ndarray:
        return self.runs.by_run(is_consulted(rule, self.runs.has_answer))

    def _by_question(self, *measures: np.ndarray) -> Outcome:
        """Several runs of one question are not independent, so they count as one."""
        questions = self.runs.questions
        return Outcome(*(np.bincount(questions, of) / np.bincount(questions) for of in measures))
