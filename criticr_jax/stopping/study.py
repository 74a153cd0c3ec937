"""Runs with their features, from which heads are fitted and rules are replayed."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np

from criticr_jax.data.trajectories import Usage
from criticr_jax.stopping.candidates import Candidate
from criticr_jax.stopping.costs import Prices
from criticr_jax.stopping.features import FEATURES, SOURCES, sources_of
from criticr_jax.stopping.head_fitting import Wanted, fit_heads
from criticr_jax.stopping.heads import Head
from criticr_jax.stopping.parts import Part
from criticr_jax.stopping.relations import RELATIONS, Target
from criticr_jax.stopping.replay import Replay
from criticr_jax.stopping.runs import Runs

logger = logging.getLogger(__name__)

_MOST_RUNS_FOR_A_HEAD = 20_000


@dataclasses.dataclass(frozen=True)
class Sample:
    runs: Runs
    values: np.ndarray  # float [rows, FEATURES]
    costs: Mapping[str, np.ndarray]  # float [rows], by source

    @classmethod
    def join(
        cls, runs: Runs, extracted: Mapping[str, Mapping[str, np.ndarray]], prices: Prices
    ) -> Self:
        values, token = np.full((len(runs.numbers), len(FEATURES)), np.nan), Usage(prompt_tokens=1)
        costs = {}
        for source, columns in extracted.items():
            for name in SOURCES[source]:
                values[:, FEATURES.index(name)] = columns[name]
            costs[source] = columns["tokens"] * prices({"stopper": token})
            costs[source] += columns["retrievals"] * prices.retrieval
        return cls(runs, values, costs)

    def subset(self, chosen: np.ndarray) -> Self:
        rows = chosen[self.runs.run_of]
        costs = {source: cost[rows] for source, cost in self.costs.items()}
        return type(self)(self.runs.subset(chosen), self.values[rows], costs)

    def predict(self, head: Head) -> np.ndarray:  # float [rows]
        return head(self.values, self.runs.numbers)

    def replay(self, candidate: Candidate, heads: Mapping[Target, Head]) -> Replay:
        by_run, free = self.runs.by_run, np.zeros(len(self.values))
        predicted = {target: by_run(self.predict(head)) for target, head in heads.items()}
        cost = sum((self.costs.get(source, free) for source in candidate.sources), free)
        return Replay(self.runs, predicted, by_run(cost), candidate.reads_probes)


class Study:
    def __init__(self, whole: Sample, parts: np.ndarray, seed: int) -> None:
        """`parts` names each run's."""
        self.whole, self._parts, self._seed = whole, parts, seed
        self.part = functools.cache(self._part)

    def _part(self, part: Part) -> Sample:
        return self.whole.subset(self._parts == part)

    def has(self, features: Iterable[str]) -> bool:
        """Whether the regressors that these features come from were trained."""
        return all(s in self.whole.costs for s in sources_of(set(features)) if s in RELATIONS)

    def fit(self, wanted: Iterable[Wanted]) -> dict[Wanted, Head]:
        """A head that reads a regressor is fitted on questions that the regressor never saw."""
        groups: dict[bool, list[Wanted]] = {}
        for head in dict.fromkeys(wanted):
            reads_regressor = not RELATIONS.keys().isdisjoint(sources_of(head.features))
            groups.setdefault(reads_regressor, []).append(head)
        heads: dict[Wanted, Head] = {}
        for reads_regressor, group in groups.items():
            chosen = np.isin(self._parts, ["heads"] if reads_regressor else ["heads", "regressors"])
            sample = self.whole.subset(chosen & (np.cumsum(chosen) <= _MOST_RUNS_FOR_A_HEAD))
            runs = sample.runs
            logger.info("Fitting %d heads on %d iterations.", len(group), len(sample.values))
            questions = runs.questions[runs.run_of]
            heads |= fit_heads(
                group, sample.values, runs.numbers, questions, runs.targets, self._seed
            )
        return heads
