"""`convert`: writes other agents' recorded runs as a folder of trajectories."""

import collections
import dataclasses
import logging
from collections.abc import Iterator
from typing import IO, Any

import pydantic_core

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_file
from criticr_jax.data.folders import claim_folder
from criticr_jax.data.locations import Location
from criticr_jax.data.question_files import read_questions
from criticr_jax.data.questions import fingerprint_questions
from criticr_jax.data.storage import write_atomically
from criticr_jax.data.trajectories import Source, Trajectory
from criticr_jax.data.trajectory_files import to_line
from criticr_jax.importing.naming import Namer
from criticr_jax.importing.reading import read_runs
from criticr_jax.importing.runs import Run, Unusable
from criticr_jax.importing.settings import ConvertConfig

logger = logging.getLogger(__name__)

TRAJECTORIES, SKIPPED = "trajectories.jsonl", "skipped.jsonl"
_COUNTS = (
    "records",
    "trajectories",
    "searches",
    "unanswered",
    "without_gold_answers",
    "predictions_unlike_the_text",
    "attempts_without_passages",
    "attempts_with_cut_passages",
)


@dataclasses.dataclass
class _Tally:
    counts: collections.Counter[str]
    protocols: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add(self, run: Run, trajectory: Trajectory) -> None:
        attempts = [attempt for search in run.searches for attempt in search.attempts]
        cut = sum(attempt.passages_cut for attempt in attempts)
        self.protocols[run.protocol] += 1
        self.counts.update(
            trajectories=1,
            searches=len(run.searches),
            unanswered=run.answer is None,
            without_gold_answers=not trajectory.golden_answers,
            predictions_unlike_the_text=run.answer_differs,
            attempts_without_passages=sum(not attempt.passages for attempt in attempts) - cut,
            attempts_with_cut_passages=cut,
        )


def convert_files(config: ConvertConfig) -> dict[str, Any]:
    questions = read_questions(config.questions or [], config)
    inputs = {
        "skip_bad_lines": config.skip_bad_lines,
        "protocol": config.protocol,
        "dataset": config.dataset,
        "files": [fingerprint_file(path) for path in config.files],
        "questions": fingerprint_questions(questions),
    }
    with claim_folder(config.out, "trajectories", inputs) as folder:
        result = folder.result
        if result is None or not (config.out / TRAJECTORIES).is_file():
            result = folder.finish(_write(config, Namer(questions, config.dataset)))
    if skipped := result["records"] - result["trajectories"]:
        logger.warning("Skipped %d records. %s says why.", skipped, config.out / SKIPPED)
    if missing := result["without_gold_answers"]:
        logger.warning("%d runs have no gold answers. --questions can supply them.", missing)
    return result


def _write(config: ConvertConfig, namer: Namer) -> dict[str, Any]:
    tally = _Tally(collections.Counter(dict.fromkeys(_COUNTS, 0)))
    with (
        write_atomically(config.out / TRAJECTORIES) as trajectories,
        write_atomically(config.out / SKIPPED) as skipped,
    ):
        for path in config.files:
            for line, run in _usable_runs(path, config, tally, skipped):
                trajectory = Trajectory(
                    **dataclasses.asdict(namer.name(run)),
                    answer=run.answer,
                    end_reason=run.end_reason,
                    protocol=run.protocol,
                    transcript=run.transcript,
                    searches=run.searches,
                    source=Source(
                        file=str(path), line=line, layout=run.layout, correct=run.correct
                    ),
                )
                trajectories.write(to_line(trajectory))
                tally.add(run, trajectory)
    return {
        **tally.counts,
        "repeated_ids": namer.repeats,
        "protocols": dict(sorted(tally.protocols.items())),
        "skipped": dict(sorted(tally.skipped.items())),
    }


def _usable_runs(
    path: Location, config: ConvertConfig, tally: _Tally, skipped: IO[bytes]
) -> Iterator[tuple[int, Run]]:
    """Records the others. A file of which nothing can be read is the wrong file."""
    fault, understood = "", False
    for line, run in read_runs(path, config):
        tally.counts["records"] += 1
        if isinstance(run, Unusable):
            tally.skipped[run.reason] += 1
            note = {"file": str(path), "line": line, "reason": run.reason, "detail": str(run)}
            skipped.write(pydantic_core.to_json(note) + b"\n")
            fault = fault or f"{path}, line {line}: {run}. Nothing in the file can be imported."
            understood |= run.reason == "no_positive"
        else:
            understood = True
            yield line, run
    if not understood:
        raise CriticrError(fault or f"{path} is empty. Give a file of recorded runs.")
