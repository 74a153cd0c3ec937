"""The figures of a stopper's report."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from criticr_jax.evaluation.page import as_png

Result = Mapping[str, Any]


def draw_trade_off(result: Result, keep_quality: float) -> bytes:
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 2, sharey=True), ("cost", "loops"), strict=True):
        _draw_against(axes, result, measure, keep_quality)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    return as_png(figure)


def draw_runs(analysis: Result) -> bytes:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    _draw_utilities(left, analysis["utility_histogram"])
    _draw_curves(right, analysis["curves"])
    return as_png(figure)


def _draw_against(axes: Axes, result: Result, measure: str, keep_quality: float) -> None:
    natural = result["natural"]

    def relative(points: list[Result], name: str) -> list[float]:
        return [point[name] / (natural[name] or 1) for point in points]

    for name, points in result["trade_offs"].items():
        style: Any = {"color": "black", "marker": "s"} if name == "cap" else {"marker": "."}
        axes.plot(relative(points, measure), relative(points, "f1"), label=name, lw=1, **style)
    chosen = result["rules"]["chosen"]
    if chosen["f1_kept"] and chosen[f"{measure}_saved"]:
        place = 1 - chosen[f"{measure}_saved"]["mean"], chosen["f1_kept"]["mean"]
        axes.plot(*place, "*", color="gold", mec="black", ms=16, label="chosen")
    axes.plot(1, 1, "o", color="white", mec="black", label="natural end")
    axes.axhline(keep_quality, color="grey", ls=":", label="target")
    what = "Total cost, with probes and predictors" if measure == "cost" else "Loops"
    axes.set(xlabel=what, ylabel="F1 kept on the test questions")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.label_outer()


def _draw_utilities(axes: Axes, histogram: Result) -> None:
    edges = np.array(histogram["edges"])
    axes.bar(edges[:-1], histogram["counts"], np.diff(edges), align="edge", log=True, ec="white")
    axes.set(xlabel="Utility: the change in F1 over one iteration", ylabel="Iterations")


def _draw_curves(axes: Axes, curves: Result) -> None:
    for name, curve in curves.items():
        axes.plot(curve["quality"], marker="o", label=f"{name} ({curve['runs']:,} runs)")
    axes.set(xlabel="Iteration", ylabel="Mean F1 of the probes")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(title="Since the first answer")
