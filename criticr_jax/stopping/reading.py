"""Reads the trajectories that a stopper is fitted on, prices them, and splits them."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import Location
from criticr_jax.data.trajectory_files import of_one_protocol, read_trajectories
from criticr_jax.models.architectures import read_architecture
from criticr_jax.models.regressor import find_base
from criticr_jax.stopping.costs import Prices
from criticr_jax.stopping.parts import Part, split_by_question
from criticr_jax.stopping.runs import Runs, SavedRun, read_runs
from criticr_jax.stopping.settings import StopperSettings


@dataclasses.dataclass(frozen=True)
class Data:
    runs: Runs
    parts: np.ndarray
    """Each run's `Part`."""
    prices: Prices
    summary: dict[str, Any]


def read_data(settings: StopperSettings, collected: Mapping[str, Any]) -> Data:
    skip, left_out = settings.skip_bad_lines, collections.Counter[str]()
    first = next(read_trajectories(settings.trajectories, skip_bad_lines=skip), None)
    if first is None:
        raise CriticrError("There are no trajectories. Run `criticr collect --probe` first.")
    encoder, protocol = read_architecture(find_base(settings.encoder))[1], first.protocol
    prices = Prices.of(
        settings,
        (encoder.parameters - (encoder.vocabulary + encoder.positions) * encoder.width) / 1e9,
        builtin=protocol == "builtin",
        builtin_critic=collected.get("critic", protocol) == "builtin",
    )

    def read(sources: Iterable[Location]) -> list[SavedRun]:
        saved = of_one_protocol(read_trajectories(sources, skip_bad_lines=skip), protocol)
        return read_runs(saved, prices, left_out, final_answers=settings.final_answers)

    given, tested = read(settings.trajectories), read(settings.eval_trajectories or ())
    parts: dict[str, Part] = dict.fromkeys((run.question for run in tested), "test")
    fitted = [run for run in given if run.question not in parts]
    left_out["also_in_eval"] = len(given) - len(fitted)
    without: list[Part] = ["validation", "calibration"] if settings.final_answers else []
    without += ["test"] if settings.eval_trajectories else []
    parts |= split_by_question(fitted, settings.seed, without)
    runs = Runs([*fitted, *tested])
    run_parts = np.array([parts[run.question] for run in runs.each])
    for part in ("regressors", "heads", "test"):
        if not runs.lengths[run_parts == part].any():
            raise CriticrError(
                f"None of the questions for the part {part} made a search, so there is nothing to "
                f"predict. Check the agent with `criticr show`. Left out: {dict(+left_out)}."
            )
    counts = dict(collections.Counter(parts.values()))
    summary: dict[str, Any] = {
        "protocol": protocol,
        "questions": counts,
        "left_out": dict(+left_out),
    }
    estimated = sum(run.is_cost_estimated for run in runs.each)
    summary["runs_with_estimated_cost"] = 0 if settings.final_answers else estimated
    return Data(runs, run_parts, prices, summary)
