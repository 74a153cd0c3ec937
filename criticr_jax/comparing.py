"""`results.json`: the scores of a run's arms, and what made them."""

from collections.abc import Mapping, Sequence
from typing import Any

from criticr_jax.arms import Experiment
from criticr_jax.configs import RunConfig
from criticr_jax.data import folders
from criticr_jax.data.trajectory_files import read_trajectories
from criticr_jax.evaluation import systems, tables
from criticr_jax.evaluation.verdict import notes_on_selection, verdict_on_training
from criticr_jax.rounds import Round

RESULTS = "results.json"


def compare_arms(
    config: RunConfig,
    experiment: Experiment,
    stage_kinds: Mapping[str, str],
    trainings: Mapping[str, Sequence[Round]],
    fingerprints: Mapping[str, str],
    notes: Sequence[str],
) -> dict[str, Any]:
    scored = {
        name: systems.score_trajectories(
            read_trajectories([config.out / "trajectories" / name]),
            strict_yes_no=config.strict_yes_no,
        )
        for name in experiment.arms
    }
    summaries = {
        name: systems.summarize(scored[name], scored[arm.against] if arm.against else None)
        | {"retriever": arm.retriever, "k": arm.agent.k, "against": arm.against}
        for name, arm in experiment.arms.items()
    }
    stages = {
        name: folders.open_folder(config.out / name, kind) for name, kind in stage_kinds.items()
    }
    results = {name: stage.result or {} for name, stage in stages.items()}
    adaptations = {note for result in results.values() for note in result.get("adaptations", ())}
    rounds = trainings.get("trained", [])
    last, chosen = rounds[-1] if rounds else ("", "")
    selections = _selections(rounds, results)
    for name, own in trainings.items():
        if name != "trained" and not all(first["blend"] for first in _selections(own[:1], results)):
            notes = [
                *notes,
                f"{name} has the base model's weights, which did as well on validation.",
            ]
    if rounds and config.select:
        notes = [*notes, *notes_on_selection(selections)]
    if failed := results.get(f"{last}trajectories/train", {}).get("incomplete_questions"):
        notes = [*notes, f"{failed} training questions met a failed call or the context limit."]
    return {
        "format_version": folders.FORMAT_VERSION,
        "verdict": verdict_on_training(summaries, selections),
        "notes": [*notes, *sorted(adaptations), *tables.caveats(summaries)],
        "systems": summaries,
        "mining": results.get(f"{chosen}pairs"),
        "training": results.get(f"{chosen}training"),
        "selections": selections,
        "provenance": {
            "model": config.model,
            "training": f"{chosen}training",
            "fingerprints": fingerprints,
            "strict_yes_no": config.strict_yes_no,
            "stages": {
                name: {"inputs": s.inputs, "versions": s.versions} for name, s in stages.items()
            },
        },
    }


def _selections(rounds: Sequence[Round], results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each round's choice, whose blend is 0 if the whole corpus overturned it."""
    selections = []
    for prefix, _ in rounds:
        if selection := results.get(f"{prefix}selection"):
            confirmation = results.get(f"{prefix}confirmation")
            blend = selection["blend"] if not confirmation or confirmation["holds"] else 0.0
            selections.append(selection | {"blend": blend, "confirmation": confirmation})
    return selections
