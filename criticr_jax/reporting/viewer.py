"""Packs a run's questions for the report's viewer. All can be searched; a bounded number open."""

import gzip
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic_core

from criticr_jax.data.locations import Location
from criticr_jax.data.trajectory_files import read_trajectories
from criticr_jax.evaluation import answers
from criticr_jax.evaluation.trajectory_lines import full_id, lines_of
from criticr_jax.evaluation.verdict import TRAINED_ALONE

MOST_OPENED = 2000
_CHARACTERS_OF_A_LINE, _CHARACTERS_OF_AN_ANSWER, _MOST_GOLDS = 1000, 200, 5


def pack_viewer(folders: Mapping[str, Location], *, strict_yes_no: bool) -> bytes:
    """`folders` has each system's trajectories, the baseline's first."""
    systems, questions = list(folders), _list_questions(list(folders.values()), strict_yes_no)
    right = systems.index(TRAINED_ALONE) if TRAINED_ALONE in systems else len(systems) - 1
    # The greatest changes, for better or worse, are the ones worth opening.
    order = sorted(
        questions,
        key=lambda key: (-abs(questions[key]["f1"][right] - questions[key]["f1"][0]), key),
    )
    for key in (opened := set(order[:MOST_OPENED])):
        questions[key]["lines"] = [None] * len(systems)
    for system, folder in enumerate(folders.values()):
        for run in read_trajectories([folder]):
            if run.key in opened:
                lines = [(*marks, text[:_CHARACTERS_OF_A_LINE]) for *marks, text in lines_of(run)]
                questions[run.key]["lines"][system] = lines
    packed = {
        "systems": systems,
        "sides": [0, right],
        "questions": [questions[key] for key in order],
    }
    return gzip.compress(pydantic_core.to_json(packed), compresslevel=6, mtime=0)


def _list_questions(folders: Sequence[Location], strict_yes_no: bool) -> dict[tuple[str, str], Any]:
    questions: dict[tuple[str, str], Any] = {}
    for system, folder in enumerate(folders):
        for run in read_trajectories([folder]):
            if run.key not in questions:
                questions[run.key] = {
                    "id": full_id(run),
                    "question": run.question[:_CHARACTERS_OF_A_LINE],
                    "gold": run.golden_answers[:_MOST_GOLDS],
                    "answers": [None] * len(folders),
                    "f1": [0] * len(folders),
                }
            f1 = answers.f1(run.answer, run.golden_answers, strict_yes_no=strict_yes_no)
            questions[run.key]["f1"][system] = round(f1, 3)
            questions[run.key]["answers"][system] = (
                run.answer and run.answer[:_CHARACTERS_OF_AN_ANSWER]
            )
    return questions
