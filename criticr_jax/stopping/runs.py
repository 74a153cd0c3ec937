"""Probed trajectories as arrays: what each stop would have scored, and what it would have cost."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.trajectories import Trajectory
from criticr_jax.evaluation import answers
from criticr_jax.stopping.costs import Prices
from criticr_jax.stopping.iterations import Iteration, iteration_of
from criticr_jax.stopping.relations import Target


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class SavedRun:
    fingerprint: str
    question: str
    """Normalised, so that all runs of one question stay on one side of a split."""
    dataset: str
    iterations: list[Iteration]
    searches: int
    has_answer: bool
    final_f1: float
    first_answered: int
    """The first probe that gave an answer."""
    quality: list[float]
    """The F1 of each probe, from the opening thought's."""
    cost: list[float]
    probe_cost: list[float]
    natural_cost: float
    is_cost_estimated: bool = False


def read_runs(
    trajectories: Iterable[Trajectory],
    prices: Prices,
    left_out: collections.Counter[str],
    *,
    final_answers: bool,
) -> list[SavedRun]:
    """In an order of their own, since questions finish in any order."""
    runs = []
    for saved in trajectories:
        if reason := _unusable(saved):
            left_out[reason] += 1
            continue
        name = f"Question {saved.dataset}/{saved.id}"
        if saved.stop:
            raise CriticrError(
                f"{name} was stopped early, so its natural end is unknown. "
                "Collect with --probe, and with no --stopper or --stop-after."
            )
        if not (final_answers or saved.is_probed):
            raise CriticrError(
                f"{name} has no probes. Run `criticr probe` on these trajectories, or collect with "
                "--probe. With --final-answers, only the final F1 is predicted."
            )
        runs.append(_condense(saved, prices, final_answers))
    return sorted(runs, key=lambda run: run.fingerprint)


def _unusable(saved: Trajectory) -> str | None:
    faults = {
        "no_gold_answers": not saved.golden_answers,
        "failed_call": saved.error is not None or saved.end_reason == "error",
        "no_transcript": not 0 <= len(saved.transcript.turns) - 1 <= len(saved.searches),
    }
    return next((reason for reason, holds in faults.items() if holds), None)


def _condense(saved: Trajectory, prices: Prices, final_answers: bool) -> SavedRun:
    thoughts, final_f1 = len(saved.transcript.turns), answers.f1(saved.answer, saved.golden_answers)
    probes = sorted(saved.probes, key=lambda probe: probe.iteration)[
        : thoughts * (not final_answers)
    ]
    quality = [answers.f1(probe.answer, saved.golden_answers) for probe in probes]
    cost = prices.through_each_thought(saved)
    return SavedRun(
        fingerprint=fingerprint_values([saved.to_row()]),
        question=answers.normalize(saved.question) or saved.question,
        dataset=saved.dataset,
        iterations=[iteration_of(saved, number) for number in range(1, thoughts)],
        searches=len(saved.searches),
        has_answer=saved.end_reason == "answer",
        final_f1=final_f1,
        first_answered=next((probe.iteration for probe in probes if probe.answer), 0),
        quality=quality or [*[math.nan] * (thoughts - 1), final_f1],
        cost=cost[:thoughts],
        probe_cost=[prices({"probe": probe.usage}) for probe in probes],
        natural_cost=cost[-1],
        is_cost_estimated=not saved.turn_usage,
    )


class Runs:
    """A row is an iteration. Rows list each run's iterations in order, run after run."""

    def __init__(self, runs: Sequence[SavedRun]) -> None:
        self.each = runs
        self.lengths = np.array([len(run.iterations) for run in runs], int)
        self.exists = np.arange(max(1, self.lengths.max(initial=0))) < self.lengths[:, None]
        """bool [runs, iterations]"""
        self.run_of, places = np.nonzero(self.exists)
        self.numbers = places + 1
        known: dict[str, int] = {}
        self.questions = np.array([known.setdefault(run.question, len(known)) for run in runs], int)
        self.final_f1 = np.array([run.final_f1 for run in runs], float)
        self.searches = np.array([run.searches for run in runs], int)
        self.natural_cost = np.array([run.natural_cost for run in runs], float)
        self.quality = self._from_opening([run.quality for run in runs])
        self.cost = self._from_opening([run.cost for run in runs])
        self.probe_cost = self._from_opening([run.probe_cost for run in runs])

    def subset(self, chosen: np.ndarray) -> Self:
        return type(self)([self.each[number] for number in np.flatnonzero(chosen).tolist()])

    def by_run(self, rows: np.ndarray) -> np.ndarray:  # [runs, iterations]; 0 past a run's end
        table = np.zeros(self.exists.shape, rows.dtype)
        table[self.exists] = rows
        return table

    @functools.cached_property
    def has_answer(self) -> np.ndarray:  # bool [rows]: whether the agent itself answered there
        answered = np.array([run.has_answer for run in self.each], bool)
        return (answered[self.run_of]) & (self.numbers == self.lengths[self.run_of])

    @functools.cached_property
    def targets(self) -> dict[Target, np.ndarray]:  # float [rows]
        quality = self.quality[self.run_of, self.numbers]
        going_on = np.where(self.has_answer, np.nan, 1)
        return {
            "quality": quality,
            "utility": quality - self.quality[self.run_of, self.numbers - 1],
            # Only what stopping would lose. What it would win by luck is noise to a predictor.
            "gain": going_on * np.maximum(self.final_f1[self.run_of] - quality, 0),
            "remaining": going_on * (self.searches[self.run_of] - self.numbers),
        }

    def _from_opening(self, lists: Sequence[list[float]]) -> np.ndarray:
        """Gives [runs, 1 + iterations], with NaN past a run's end."""
        table = np.full((len(lists), 1 + self.exists.shape[1]), np.nan)
        for row, values in zip(table, lists, strict=True):
            row[: len(values)] = values
        return table
