"""The tables that only a run's report shows."""

import collections
from collections.abc import Mapping
from typing import Any

from criticr_jax.evaluation.tables import Systems, Table, with_interval
from criticr_jax.evaluation.verdict import Selections

_DROPPED_SEARCHES = {
    "searches_never_accepted": "the critic accepted no attempt",
    "searches_with_critic_error": "the critic failed, or gave no verdict",
    "searches_unjudged": "no critic ran",
    "searches_with_cut_positive": "the accepted passages were saved cut short",
}


def critic_table(systems: Systems) -> Table:
    def share(part: int, whole: int) -> str:
        return f"{part / whole:.1%}" if whole else ""

    rows = []
    for name, system in systems.items():
        yes, no = (system["verdicts"].get(verdict, 0) for verdict in ("yes", "no"))
        if yes + no:
            known = system.get("verdicts_on_gold", {})
            found, missed, false = (known.get(k, 0) for k in ("yes_gold", "no_gold", "yes_other"))
            rates = share(yes, yes + no), share(found, found + false), share(found, found + missed)
            rows.append([name, f"{yes + no:,}", *rates])
    return Table("The critic", ["System", "Verdicts", "Accepted", "Precision", "Recall"], rows)


def mining_table(mining: Mapping[str, Any]) -> Table:
    count = collections.defaultdict(int, mining)
    correct, with_negatives = count["correct_trajectories"], count["pairs_with_negatives"]
    test = f"the answer is right, by {mining['correct']}"
    dropped = {why: count[key] for key, why in _DROPPED_SEARCHES.items()}
    groups = {
        "Trajectories": [
            ("kept", "with any answer" if mining["correct"] == "any" else test, correct),
            ("dropped", "the answer is wrong or missing", count["trajectories"] - correct),
            ("dropped", "held out to choose the model", count["held_out_trajectories"]),
        ],
        "Their searches": [
            ("kept", "an attempt was accepted", count["searches"] - sum(dropped.values())),
            *(("dropped", why, searches) for why, searches in dropped.items()),
        ],
        "Missed answers": [
            ("kept", "a hit holds the answer", count["missed_answers_found"]),
            ("dropped", "no hit holds it", count["missed_answers_not_found"]),
        ],
        "Hard negatives": [
            ("kept", "a top hit of the index", count["negatives_from_index"]),
            ("dropped", "rejected, but perhaps relevant", count["rejected_passages_spared"]),
        ],
        "Pairs": [
            ("kept", "with a hard negative", with_negatives),
            ("kept", "with none", count["pairs"] - with_negatives),
        ],
    }
    rows = [
        ["" if place else name, outcome, why, f"{number:,}"]
        for name, group in groups.items()
        for place, (outcome, why, number) in enumerate(row for row in group if row[2])
    ]
    return Table("Mining", ["", "", "Why", "Count"], rows)


def training_table(training: Mapping[str, Any]) -> Table:
    rows = [
        [
            str(number),
            str(epoch["step"]),
            "not measured"
            if epoch["validation_loss"] is None
            else f"{epoch['validation_loss']:.4f}",
            "exported" if epoch["step"] == training["best_step"] else "",
        ]
        for number, epoch in enumerate(training["epochs"], start=1)
    ]
    return Table("Training", ["Epoch", "Step", "Validation loss", ""], rows)


def selection_table(selections: Selections) -> Table:
    rows = []
    for number, selection in enumerate(selections, start=1):
        named = [
            (
                f"{found['variant']}, blend {found['blend']:g}" if found["blend"] else "the start",
                found,
            )
            for found in selection["candidates"]
        ]
        if confirmation := selection["confirmation"]:
            outcome = "kept" if confirmation["holds"] else "dropped"
            named.append((f"the best, on the whole corpus: {outcome}", confirmation))
        for name, found in named:
            scores = (
                with_interval(found["answer_recall"], ".3f"),
                with_interval(found["gain"], "+.3f"),
            )
            rows.append([str(number), f"{selection['questions']:,}", name, *scores])
    header = ["Round", "Questions", "Candidate", "Answer found", "Gain"]
    return Table("Choosing the model", header, rows)
