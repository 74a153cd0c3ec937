"""The table of each recipe's gains over the base model, in Markdown."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import fsspec
import numpy as np

from criticr_jax.data.trajectories import Trajectory
from criticr_jax.evaluation import answers
from criticr_jax.evaluation.intervals import Scores, estimate, paired_differences
from criticr_jax.evaluation.retrievers import findable_answers
from criticr_jax.evaluation.systems import score_trajectories
from criticr_jax.evaluation.tables import with_interval

Runs = Mapping[str, Sequence[list[Trajectory]]]
"""For each recipe, the agent's runs under each seed. The base model is first, and has one."""

_MEASURES = {"gold_recall": "Gold recall", "f1": "F1", "answer": "Answer retrieved"}


def tabulate(runs: Runs, trained_on: Collection[str], question_files: Sequence[Path]) -> str:
    """A recipe's score on a question is its mean over the seeds."""
    base, *recipes = ([_measures(each) for each in seeds] for seeds in runs.values())
    questions, new = runs["base"][0], _with_new_gold(question_files)
    seen = [run for run in questions if run.dataset in trained_on]
    parts = {"": seen, "no gold passage in training": [r for r in seen if r.question in new]}
    for name in sorted({run.dataset for run in questions}, key=lambda n: (n not in trained_on, n)):
        label = name + ", left out of training" * (name not in trained_on)
        parts[label] = [run for run in questions if run.dataset == name]

    def rows(measure: str, part: str) -> Iterator[list[str]]:
        keys = {run.key for run in parts[part]} & base[0][measure].keys()
        if not keys:
            return
        before = {key: base[0][measure][key] for key in keys}
        gains = [
            [
                paired_differences({key: seed[measure][key] for key in keys}, before)
                for seed in seeds
            ]
            for seeds in recipes
        ]
        name = f"{part or f'**{_MEASURES[measure]}**'} ({len(keys):,})"
        cells = [with_interval(estimate(_mean(seeds)), "+.3f") for seeds in gains]
        yield [name, with_interval(estimate(before), ".3f"), *cells]
        if gains and not part:
            each = ([f"{estimate(seed)['mean']:+.3f}" for seed in seeds] for seeds in gains)
            yield ["each seed", "", *map(", ".join, each)]
        if len(gains) > 1 and not part:
            first, *others = map(_mean, gains)
            leads = (with_interval(estimate(paired_differences(o, first)), "+.3f") for o in others)
            yield [f"over {list(runs)[1]}", "", "", *leads]

    table = [["Questions", *runs], ["---"] * (1 + len(runs))]
    for measure in _MEASURES:
        table += [
            row for part in (parts if measure != "answer" else [""]) for row in rows(measure, part)
        ]
    return "\n".join(f"| {' | '.join(row)} |" for row in table)


def compare_runs(before: list[Trajectory], after: list[Trajectory]) -> str:
    hits = (
        [s.committed_passages[0].id for r in runs for s in r.searches] for runs in (before, after)
    )
    changed = [old != new for old, new in zip(*hits, strict=True)]
    moves = paired_differences(*(_measures(runs)["gold_recall"] for runs in (after, before)))
    moved = with_interval(estimate(moves), "+.3f")
    return f"{sum(changed)} of {len(changed)} hits changed, and gold recall by {moved}."


def _measures(runs: list[Trajectory]) -> dict[str, Scores]:
    found = {
        run.key: any(
            answers.contains_answer(hit.contents, golds)
            for search in run.searches
            for hit in search.committed_passages
        )
        for run in runs
        if (golds := findable_answers(run))
    }
    return score_trajectories(runs).measures | {"answer": found}


def _mean(seeds: Sequence[Scores]) -> Scores:
    return {key: np.mean([seed[key] for seed in seeds]) for key in seeds[0]}


def _with_new_gold(paths: Sequence[Path]) -> set[str]:
    """The questions whose file gives `metadata.n_gold_in_train` as 0."""
    new = set()
    for path in paths:
        with fsspec.open(path, compression="infer") as lines:
            rows = list(map(json.loads, lines))
        new |= {row["question"] for row in rows if row["metadata"].get("n_gold_in_train") == 0}
    return new
