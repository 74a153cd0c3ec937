"""Results as rows of text, which the terminal and the HTML report both show."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from criticr_jax.data.questions import SYNTHETIC
from criticr_jax.evaluation.intervals import FEWEST_QUESTIONS, Estimate

Systems = Mapping[str, Mapping[str, Any]]

_TITLES = {"em": "EM", "f1": "F1", "gold_recall": "Gold recall"}
BUILTIN_NOTE = (
    "These are the built-in agent's figures: a small reader and a cross-encoder, not an LLM."
)


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def quality_table(systems: Systems) -> Table:
    rows = []
    for measure in next(iter(systems.values()))["intervals"]:
        for number, (name, system) in enumerate(systems.items()):
            gain = system.get("gain", {}).get(measure)
            score = (
                with_interval(system["intervals"][measure], ".3f")
                if measure in system["intervals"]
                else ""
            )
            title = "" if number else _TITLES.get(measure, measure)
            over = (
                "" if system.get("against") in (None, "baseline") else f" over {system['against']}"
            )
            rows.append([title, name, score, with_interval(gain, "+.3f") + over if gain else ""])
    header = ["Measure", "System", "Mean [95% interval]", "Gain over baseline"]
    columns = 4 if any("gain" in system for system in systems.values()) else 3
    return Table("Quality", header[:columns], [row[:columns] for row in rows])


def dataset_table(systems: Systems) -> Table:
    def cell(scores: Mapping[str, Any], measure: str) -> str:
        if gain := scores.get("gain", {}).get(measure):
            return f"{scores[measure]:.3f}, {with_interval(gain, '+.3f')}"
        if found := scores.get("intervals", {}).get(measure):
            return with_interval(found, ".3f")
        return f"{scores[measure]:.3f}" if measure in scores else ""

    first = next(iter(systems.values()))
    measures = list(first["intervals"])
    rows = [
        [dataset, f"{scores['questions']:,}", name, *(cell(scores, m) for m in measures)]
        for dataset in first["datasets"]
        for name, system in systems.items()
        for scores in [system["datasets"][dataset]]
    ]
    titles = [_TITLES.get(measure, measure) for measure in measures]
    return Table(
        "By data set, with paired gains", ["Data set", "Questions", "System", *titles], rows
    )


def cost_table(systems: Systems) -> Table:
    fields = ("calls", "retries", "prompt_tokens", "completion_tokens")
    rows = [
        [name, role, *(f"{usage[field] / system['questions']:,.2f}" for field in fields)]
        for name, system in systems.items()
        for role, usage in system["cost"].items()
    ]
    header = ["System", "Role", "Calls", "Retries", "Prompt tokens", "New tokens"]
    return Table("Cost for one question", header, rows)


def endings_table(systems: Systems) -> Table:
    def counts(counted: Mapping[str, int]) -> str:
        return ", ".join(f"{name} {count:,}" for name, count in counted.items())

    rows = [[name, counts(s["end_reasons"]), counts(s["verdicts"])] for name, s in systems.items()]
    return Table("How questions ended", ["System", "End reasons", "Critic's verdicts"], rows)


def caveats(systems: Systems) -> list[str]:
    """What a reader must know before trusting the tables."""
    notes = []
    if any("builtin" in system.get("protocols", []) for system in systems.values()):
        notes.append(BUILTIN_NOTE)
    if any(SYNTHETIC in system["datasets"] for system in systems.values()):
        notes.append("No person asked the synthetic questions. Real ones may score otherwise.")
    for name, system in systems.items():
        endings = system.get("end_reasons", {}).items()
        if unanswered := sum(n for why, n in endings if why not in ("answer", "early_stop")):
            notes.append(
                f"{name}: {unanswered} of {system['questions']} got no answer, and score 0."
            )
        if missing := system.get("questions_without_gold_answers"):
            notes.append(
                f"{name}: {missing} of {system['questions']} have no gold answers, "
                "and are left out of EM and F1."
            )
        if left_out := system.get("runs_left_out"):
            notes.append(
                f"{name}: {left_out} runs are left out, having no search, or no gold answer other "
                "than yes or no."
            )
        if repeats := system.get("repeated_questions"):
            notes.append(
                f"{name}: {repeats} of {system['questions']} runs repeat a question. The means "
                "mix them, and the intervals take them as independent."
            )
        if errors := system.get("verdicts", {}).get("error"):
            judged = sum(system["verdicts"].values())
            notes.append(f"{name}: {errors} of {judged} judgements failed or had no verdict.")
        recalls = [
            e["mean"]
            for measure, e in system["intervals"].items()
            if "recall" in measure and "answer" not in measure
        ]
        if recalls and not any(recalls):
            notes.append(f"{name}: no gold passage was found. Check that gold ids are corpus ids.")
        gains, against = system.get("gain", {}).items(), system.get("against", "baseline")
        against = "the baseline" if against == "baseline" else against
        if worse := [
            _TITLES.get(measure, measure) for measure, gain in gains if (gain["high"] or 0) < 0
        ]:
            notes.append(f"{name} is worse than {against}, beyond chance, in: {', '.join(worse)}.")
    if any(e["low"] is None for system in systems.values() for e in system["intervals"].values()):
        notes.append(f"An interval needs at least {FEWEST_QUESTIONS} questions in each data set.")
    return notes


def with_interval(estimate: Estimate, spec: str) -> str:
    if estimate["low"] is None:
        return f"{estimate['mean']:{spec}}"
    return f"{estimate['mean']:{spec}} [{estimate['low']:{spec}}, {estimate['high']:{spec}}]"
