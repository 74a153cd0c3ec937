"""Writes a stopper's report and its figures."""

from collections.abc import Mapping
from typing import Any

from criticr_jax.data.locations import Location
from criticr_jax.data.storage import write_atomically
from criticr_jax.evaluation.page import REPORT, Section, write_page
from criticr_jax.stopping import tables
from criticr_jax.stopping.plots import draw_runs, draw_trade_off

_RULES = (
    "Each rule has the boldest threshold that passed on the calibration questions; the paper's "
    "thresholds and the numbered caps are as given. The last column is in points of F1 kept. The "
    "confidence holds for a rule chosen beforehand, and not for the best-looking row of this table."
)
_PREDICTIONS = (
    "Quality is the F1 of the answer that the agent would give after an iteration, and utility is "
    "its change over that iteration. w is how many iterations a prediction sees."
)


def write_report(folder: Location, result: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
    correlations, *regressors = tables.prediction_tables(result, intervals=True)
    sections = [Section.of(correlations, _PREDICTIONS), *map(Section.of, regressors)]
    if "rules" in result:
        trade_off = trade_off_section(result, inputs["keep_quality"], _RULES)
        runs = Section.of(
            tables.analysis_table(result["analysis"]), image=draw_runs(result["analysis"])
        )
        sections = [trade_off, *sections, runs]
        for name, section in (("quality-against-cost.png", trade_off), ("runs.png", runs)):
            with write_atomically(folder / name) as stream:
                stream.write(section.image)
    write_page(
        folder / REPORT,
        verdict=result["verdict"],
        notes=tables.stopper_notes(result),
        sections=sections,
        provenance={"stopper": result["stopper"], "questions": result["questions"], **inputs},
    )


def trade_off_section(result: Mapping[str, Any], keep_quality: float, text: str) -> Section:
    if "rules" not in result:
        return Section("Stopping early", text)
    table, image = tables.rule_table(result["rules"]), draw_trade_off(result, keep_quality)
    return Section("Stopping early", text, table, image)
