"""`eval`: scores trajectories or a retriever, alone or against a baseline."""

import contextlib
from typing import IO, Any

from criticr_jax.configs import EvalConfig
from criticr_jax.data.beir import Grades, find_beir, read_grades
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.formats.sources import Source
from criticr_jax.data.locations import Location
from criticr_jax.data.question_files import read_questions
from criticr_jax.data.questions import Question
from criticr_jax.data.retriever import Retriever
from criticr_jax.data.storage import write_atomically
from criticr_jax.data.trajectory_files import read_trajectories
from criticr_jax.evaluation import retrievers
from criticr_jax.evaluation.systems import Scored, score_trajectories, summarize
from criticr_jax.retrieval.opening import open_retriever


def evaluate(config: EvalConfig) -> dict[str, Any]:
    return _evaluate_answers(config) if config.index is None else _evaluate_retriever(config)


def _evaluate_answers(config: EvalConfig) -> dict[str, Any]:
    def score(source: Any) -> Scored:
        trajectories = read_trajectories([source], skip_bad_lines=config.skip_bad_lines)
        return score_trajectories(trajectories, strict_yes_no=config.strict_yes_no)

    return summarize(
        score(config.trajectories), score(config.baseline) if config.baseline else None
    )


def _evaluate_retriever(config: EvalConfig) -> dict[str, Any]:
    assert config.index is not None
    skip, judged, details = config.skip_bad_lines, [], {}
    if config.beir:
        judged = _read_beir(config.beir, config)
    elif config.questions:
        questions = read_questions(config.questions, config, need_answers=False)
        judged = retrievers.with_gold_passages(questions)
        details["questions_without_gold"] = len(questions) - len(judged)

    def score(retriever: Retriever, run_file: IO[bytes] | None = None) -> Scored:
        if config.trajectories is None:
            return retrievers.score_rankings(retriever, judged, config.depths, run_file)
        saved = read_trajectories([config.trajectories], skip_bad_lines=skip)
        return retrievers.score_sub_queries(retriever, saved, config.depths)

    writing = write_atomically(config.run_file) if config.run_file else contextlib.nullcontext()
    with open_retriever(config.index, config) as retriever, writing as run_file:
        scored = score(retriever, run_file)
    if config.baseline is None:
        return summarize(scored) | details
    # --model names the first index's model alone.
    with open_retriever(config.baseline, config.model_copy(update={"model": None})) as retriever:
        return summarize(scored, score(retriever)) | details


def _read_beir(folder: Location, config: EvalConfig) -> list[tuple[Question, Grades]]:
    if (beir := find_beir(Source.of(folder))) is None:
        raise CriticrError(f"{folder} has no qrels folder. Give a folder in BEIR's layout.")
    grades = read_grades(beir.qrels, config)
    return [(q, grades[q.id]) for q in read_questions([folder], config, need_answers=False)]
