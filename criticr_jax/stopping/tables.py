"""A stopper's result as rows of text, which the terminal and the report both show."""

from collections.abc import Mapping
from typing import Any

from criticr_jax.evaluation.intervals import Estimate
from criticr_jax.evaluation.tables import BUILTIN_NOTE, Table, with_interval

Result = Mapping[str, Any]

_RULE_COLUMNS = {
    "loops_saved": ("Loops saved, %", ".1f"),
    "cost_saved": ("Cost saved, %", ".1f"),
    "f1_kept": ("F1 kept, %", ".1f"),
    "over_cap_at_equal_cost": ("Over a cap of equal cost", "+.1f"),
}


def stopper_tables(result: Result) -> list[Table]:
    """For a terminal, which has no room for the correlations' intervals."""
    tables = prediction_tables(result, intervals=False)
    if "rules" in result:
        tables = [analysis_table(result["analysis"]), *tables, rule_table(result["rules"])]
    return tables


def prediction_tables(result: Result, *, intervals: bool) -> list[Table]:
    tables = [_correlation_table(result["correlations"], intervals)]
    if cells := result["regressors"]:
        rows = [[name, _pair(cell, True)] for name, cell in cells.items()]
        tables.append(Table("Each regressor alone, against its target", ["Feature", "r / τ"], rows))
    return tables


def stopper_notes(result: Result) -> list[str]:
    tested, for_regressors, for_heads = (
        result["questions"].get(part, 0) for part in ("test", "regressors", "heads")
    )
    notes = [
        f"Correlations and savings are on {tested:,} test questions, used for no fitting or "
        "tuning. Brackets are 95% intervals. Cost includes every probe and prediction.",
        f"Regressors were trained on {for_regressors:,} questions, and heads that read one on "
        f"{for_heads:,} others. Other heads were fitted on both.",
    ]
    if result["protocol"] == "builtin":
        notes.append(f"{BUILTIN_NOTE} They are not comparable with published ones.")
    if left_out := result["left_out"]:
        reasons = (f"{count:,} ({why.replace('_', ' ')})" for why, count in left_out.items())
        notes.append(f"Trajectories left out: {', '.join(reasons)}.")
    if missing := result["missing_features"]:
        notes.append(
            f"These features were always missing: {', '.join(missing)}. Those of ranked lists need "
            "--index, those of the critic a critic, and prob a server with log-probabilities."
        )
    if estimated := result["runs_with_estimated_cost"]:
        notes.append(
            f"{estimated:,} runs record no tokens, so their cost is from their text's length."
        )
    return notes


def rule_table(rules: Result) -> Table:
    def cell(estimate: Estimate | None, spec: str) -> str:
        if estimate is None:
            return ""
        scaled: Any = {end: value and 100 * value for end, value in estimate.items()}  # type: ignore[operator]
        return with_interval(scaled, spec)

    rows = [
        [name, *(cell(scores[key], spec) for key, (_, spec) in _RULE_COLUMNS.items())]
        if scores["rule"]
        else [name, "does not stop", "", "", ""]
        for name, scores in rules.items()
    ]
    return Table("Rules", ["Rule", *(title for title, _ in _RULE_COLUMNS.values())], rows)


def _correlation_table(correlations: Result, intervals: bool) -> Table:
    first = next(iter(correlations.values()))
    columns = [(target, window) for target, cells in first.items() for window in cells]
    rows = [
        [name, *(_pair(cells[target][window], intervals) for target, window in columns)]
        for name, cells in correlations.items()
    ]
    header = ["Features", *(f"{target.capitalize()}, w={window}" for target, window in columns)]
    return Table("Predictions: Pearson r / Kendall τ", header, rows)


def _pair(cell: Result, intervals: bool) -> str:
    def number(estimate: Estimate | None) -> str:
        if estimate is None:
            return "none"
        text = with_interval(estimate, ".3f") if intervals else f"{estimate['mean']:.3f}"
        return text.replace("0.", ".")

    return (" / " if intervals else "/").join(number(cell[name]) for name in ("r", "tau"))


def analysis_table(analysis: Result) -> Table:
    measures = "final_f1", "gain_over_first_probe", "mean_utility", "mean_searches"
    rows = [
        [name, f"{row['runs']:,}", *("" if row[m] is None else f"{row[m]:.3f}" for m in measures)]
        for name, row in (*analysis["datasets"].items(), ("all", analysis["all"]))
    ]
    header = ["Data set", "Runs", "Final F1", "Gain over first probe", "Mean utility", "Searches"]
    return Table("The natural runs", header, rows)
