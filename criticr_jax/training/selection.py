"""Chooses among the base model and blends of the trained ones, with no passage labels.

Each candidate searches again for the validation questions' own sub-queries, and is scored by
whether it finds their answers.
"""

import itertools
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from criticr_jax.data.fingerprints import fingerprint_file
from criticr_jax.data.folders import claim_folder, open_folder, write_json
from criticr_jax.data.passages import Passage
from criticr_jax.data.question_files import read_questions
from criticr_jax.data.retriever import Hit, Retriever
from criticr_jax.data.trajectories import Trajectory
from criticr_jax.data.trajectory_files import read_trajectories
from criticr_jax.evaluation.intervals import FEWEST_QUESTIONS, Scores, estimate, paired_differences
from criticr_jax.evaluation.retrievers import can_score, score_sub_queries
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.settings import ComputeSettings
from criticr_jax.training.blending import load_blend
from criticr_jax.training.settings import MAIN, ConfirmConfig, SelectConfig, ValidationConfig

logger = logging.getLogger(__name__)

_POOLED_HITS, _QUERIES_AT_ONCE = 20, 256


class Candidate(NamedTuple):
    variant: str
    blend: float


BASE = Candidate(MAIN, 0.0)
OpenIndex = Callable[[], AbstractContextManager[Retriever]]


def select_blend(config: SelectConfig, open_index: OpenIndex) -> dict[str, Any]:
    """`open_index` gives the corpus under the model that training started from."""
    trainings = {name: open_folder(path, "training") for name, path in config.checkpoints.items()}
    inputs = {
        "trainings": {name: training.inputs for name, training in trainings.items()},
        "questions": fingerprint_file(config.questions),
        "depths": config.depths,
        "blends": config.blends,
    }
    with claim_folder(config.out, "selection", inputs) as folder:
        if folder.result is not None:
            return folder.result
        scores: dict[Candidate, Scores] = {}
        if len(runs := _validation_runs(config)) >= FEWEST_QUESTIONS:
            with open_index() as index:
                scores[BASE] = _score(base := _Pooling(index), runs, config.depths)
            logger.info("Comparing on %d questions and %d passages.", len(runs), len(base.pool))
            for blend, name in itertools.product(sorted(set(config.blends)), trainings):
                step = (trainings[name].result or {})["best_step"]
                embedder = load_blend(
                    trainings[name].path, step, blend, ComputeSettings.taken_from(config)
                )
                pool = _PoolSearch(embedder, list(base.pool))
                scores[Candidate(name, blend)] = _score(pool, runs, config.depths)
        _write_scores(config, runs, {f"{c.variant} {c.blend:g}": s for c, s in scores.items()})
        return folder.finish({"questions": len(runs), **choose(scores)})


def confirm_choice(
    config: ConfirmConfig, open_base: OpenIndex, open_trained: OpenIndex
) -> dict[str, Any]:
    """The pool lacks the passages that would mislead the winner alone, and so flatters it."""
    selection = open_folder(config.selection, "selection")
    with claim_folder(config.out, "confirmation", selection.inputs) as folder:
        if folder.result is not None:
            return folder.result
        runs, scores = _validation_runs(config), []
        for open_index in (open_base, open_trained):
            with open_index() as index:
                scores.append(_score(index, runs, config.depths))
            del index
        _write_scores(config, runs, dict(zip(("start", "winner"), scores, strict=True)))
        gain = estimate(paired_differences(scores[1], scores[0]))
        found = {"answer_recall": estimate(scores[1]), "gain": gain}
        return folder.finish({"holds": gain["mean"] > 0, **found})


def _write_scores(
    config: ValidationConfig, runs: Sequence[Trajectory], scores: dict[str, Scores]
) -> None:
    columns = {name: list(each.values()) for name, each in scores.items()}
    write_json(config.out / "scores.json", {"questions": [run.key for run in runs], **columns})


def _validation_runs(config: ValidationConfig) -> list[Trajectory]:
    keys = {question.key for question in read_questions([config.questions])}
    saved = read_trajectories([config.trajectories])
    return sorted((r for r in saved if r.key in keys and can_score(r)), key=lambda r: r.key)


def choose(scores: dict[Candidate, Scores]) -> dict[str, Any]:
    """A tie goes to the blend nearest the base model, which forgets least.

    Where answers are too seldom found to compare by, as free-form ones are, training stands.
    """
    found = {key for each in scores.values() for key, score in each.items() if score}
    if len(found) < FEWEST_QUESTIONS:
        return {"variant": MAIN, "blend": 1.0, "candidates": []}
    candidates: list[dict[str, Any]] = [
        {
            "variant": candidate.variant,
            "blend": candidate.blend,
            "answer_recall": estimate(each),
            "gain": estimate(paired_differences(each, scores[BASE])),
        }
        for candidate, each in sorted(scores.items(), key=lambda item: item[0].blend)
    ]
    best = max(candidates, key=lambda candidate: candidate["gain"]["mean"])
    return {"variant": best["variant"], "blend": best["blend"], "candidates": candidates}


def _score(retriever: Retriever, runs: Sequence[Trajectory], depths: Sequence[int]) -> Scores:
    """Every question weighs the same, since a small data set has few here."""
    measures = score_sub_queries(retriever, runs, depths).measures.values()
    return {
        ("", repr(run.key)): float(np.mean([measure[run.key] for measure in measures]))
        for run in runs
    }


class _Pooling:
    """Searches an index, and keeps the passages near each query."""

    def __init__(self, index: Retriever) -> None:
        self._index = index
        self.pool: dict[Passage, None] = {}

    def search(
        self, queries: Sequence[str], k: int, instructions: Sequence[str] | None = None
    ) -> list[list[Hit]]:
        found = self._index.search(queries, k + _POOLED_HITS, instructions)
        self.pool.update((Passage(hit.id, hit.contents), None) for hits in found for hit in hits)
        return [hits[:k] for hits in found]


class _PoolSearch:
    """Exact search in a few passages, so that no candidate has to encode the corpus."""

    def __init__(self, embedder: Embedder, passages: Sequence[Passage]) -> None:
        self._embedder, self._passages = embedder, passages
        self._vectors = embedder.embed((passage.contents for passage in passages), "passage")

    def search(
        self, queries: Sequence[str], k: int, instructions: Sequence[str] | None = None
    ) -> list[list[Hit]]:
        asked = self._embedder.embed(queries, "query", instructions)
        return [
            [
                Hit(self._passages[row].id, float(scores[row]), self._passages[row].contents)
                for row in np.argsort(-scores, kind="stable")[:k]
            ]
            for start in range(0, len(asked), _QUERIES_AT_ONCE)
            for scores in asked[start : start + _QUERIES_AT_ONCE] @ self._vectors.T
        ]
