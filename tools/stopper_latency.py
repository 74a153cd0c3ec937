"""Times a fitted stopper's decisions on saved trajectories, alone and in batches."""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np

import criticr_jax
from criticr_jax.data.folders import open_folder
from criticr_jax.data.trajectory_files import read_trajectories
from criticr_jax.stopping.iterations import iteration_of
from criticr_jax.stopping.stopper import FittedStopper, Watch


def time_calls(stopper: FittedStopper, runs: list, size: int) -> list[float]:
    seconds = []
    for start in range(0, len(runs), size):
        watched = [(run, Watch()) for run in runs[start : start + size]]
        for number in range(1, 1 + max(len(run.searches) for run, _ in watched)):
            started = time.perf_counter()
            stopper([(iteration_of(r, number), w) for r, w in watched if len(r.searches) >= number])
            seconds.append(time.perf_counter() - started)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("stopper", "trajectories", "index"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    folder = open_folder(options.stopper, "stopper")
    stopper = FittedStopper.open(folder, criticr_jax.Index(options.index))
    if stopper is None:
        raise SystemExit("This stopper never stops, so it decides nothing.")
    runs = list(itertools.islice(read_trajectories([options.trajectories]), 512))
    decisions = sum(len(run.searches) for run in runs)
    for size in (1, 64):
        time_calls(stopper, runs[:64], size)
        calls = 1000 * np.array(time_calls(stopper, runs, size))
        print(
            f"{size} at a time: {calls.sum() / decisions:.2f} ms "
            f"a decision; a call's median is {np.median(calls):.1f} ms, its most {calls.max():.1f}."
        )


if __name__ == "__main__":
    main()
