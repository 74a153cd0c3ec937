"""The figures of a run's report."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from criticr_jax.evaluation.page import as_png
from criticr_jax.evaluation.tables import Systems

_MOST_POINTS = 500


def draw_quality_against_tokens(systems: Systems) -> bytes:
    """No image if no token was counted."""
    tokens = {
        name: sum(
            used["prompt_tokens"] + used["completion_tokens"] for used in system["cost"].values()
        )
        for name, system in systems.items()
    }
    if not any(tokens.values()):
        return b""
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, system in systems.items():
        f1 = system["intervals"]["f1"]
        reach = (
            None
            if f1["low"] is None
            else np.abs([[f1[end] - f1["mean"]] for end in ("low", "high")])
        )
        axes.errorbar(
            tokens[name] / system["questions"], f1["mean"], reach, fmt="o", capsize=4, label=name
        )
    axes.set(xlabel="Tokens for one question, read and written by all roles", ylabel="F1")
    axes.set_xlim(left=0)
    figure.legend(loc="outside right center")
    return as_png(figure)


def draw_training(curves: Mapping[str, Sequence[tuple[int, float]]]) -> bytes:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    if training := curves.get("train/loss"):
        # Means of neighbouring steps, so that a long run draws as a line and not as a band.
        groups = np.array_split(training, min(len(training), _MOST_POINTS))
        axes.plot(*np.transpose([group.mean(0) for group in groups]), lw=1, label="training")
    if validation := curves.get("validation/loss"):
        axes.plot(*np.transpose(validation), "o-", label="validation")
    axes.set(xlabel="Step", ylabel="Loss")
    axes.legend()
    return as_png(figure)
