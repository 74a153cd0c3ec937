"""Times each command that reads trajectories, as their number grows. Results are JSON lines.

The trajectories are copies of a scripted agent's, with synthetic answers and probes. The models
are tiny and the retriever answers at once, so that the times are those of everything else.
"""

import argparse
import itertools
import os
import random
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import agent_script
import scripted_server
import timed_commands
import workloads

import criticr_jax
from criticr_jax.data.folders import claim_folder, write_json
from criticr_jax.data.trajectories import Probe, Trajectory
from criticr_jax.data.trajectory_files import read_so_far, to_line

STEPS = "resume-collect", "eval", "report", "mine", "mine-index", "resume-train", "fit-stopper"
_ORIGINALS, _LEFT_TO_COLLECT = 300, 100
_SYSTEMS = "baseline", "critic-r-zero"
_ANSWERS = "Paris", "Lyon"


def measure(count: int, steps: Sequence[str], work: Path, tokenizer: Path, model: Path) -> None:
    def timed(step: str, *arguments: object) -> None:
        if step in steps:
            _, seconds, peak = timed_commands.run(*arguments)
            timed_commands.print_figures(
                step=step, trajectories=count, seconds=seconds, peak_gib=peak / 2**30
            )

    rows = ({"id": str(n), "question": agent_script.question(n)} for n in range(count))
    workloads.write_lines(
        questions := work / "q.jsonl", [r | {"answer": _ANSWERS[0]} for r in rows]
    )
    log = work / "collected" / "trajectories.jsonl"
    first, second = (work / "run" / "trajectories" / name / log.name for name in _SYSTEMS)
    with scripted_server.serving(agent_script.Script(), str(tokenizer), "instant") as url:
        collect = "collect", "--questions", questions, "--index", url, "--out", log.parent
        collect += "--reasoner", tokenizer, "--reasoner-url", f"{url}/v1", "--concurrency", 32
        timed_commands.interrupt(lambda: _lines_in(log) >= _ORIGINALS, *collect)
        originals = list(read_so_far(log.parent))
        for path in (first, second):
            path.parent.mkdir(parents=True)
        with first.open("wb") as stream:
            stream.writelines(map(to_line, _copies(originals, count)))
        os.link(first, second)
        with first.open("rb") as lines, log.open("wb") as stream:
            stream.writelines(itertools.islice(lines, count - _LEFT_TO_COLLECT))
        timed("resume-collect", *collect)
        shutil.rmtree(log.parent)
        timed("mine-index", "mine", "--trajectories", first, "--index", url, "--out", work / "all")
    timed("mine", "mine", "--trajectories", first, "--out", work / "correct")
    timed("eval", "eval", "--trajectories", first, "--baseline", second)
    _write_results(work / "run", originals)
    timed("report", "report", work / "run")
    fitting = "--encoder", model, "--regressors", "none", "--out", work / "stopper"
    timed("fit-stopper", "fit-stopper", "--trajectories", first, *fitting)
    if "resume-train" in steps:
        seconds = _resume_training(work / "all", model, work / "training")
        timed_commands.print_figures(step="resume-train", trajectories=count, seconds=seconds)


def _copies(originals: Sequence[Trajectory], count: int) -> Iterator[Trajectory]:
    """Each has its own question, queries and passages, so that none is done only once."""
    draw = random.Random(0)
    for number, original in zip(range(count), itertools.cycle(originals)):
        text = original.model_dump_json().replace(f"q{original.id}s", f"q{number}s")
        copy = Trajectory.model_validate_json(text)
        copy.id, copy.question = str(number), agent_script.question(number)
        copy.probes = [
            Probe(iteration=at, answer=draw.choice(_ANSWERS), confidence=-draw.random())
            for at in range(len(copy.transcript.turns))
        ]
        copy.answer = copy.probes[-1].answer
        yield copy


def _write_results(run: Path, originals: Sequence[Trajectory]) -> None:
    """The report's tables, whose size does not depend on the number of questions."""
    (few := run / "few.jsonl").write_bytes(b"".join(map(to_line, originals)))
    scores = criticr_jax.eval(trajectories=few) | {"retriever": "base", "k": 1, "against": None}
    results = {"systems": dict.fromkeys(_SYSTEMS, scores), "mining": None, "training": None}
    (aside := run.with_name("aside")).mkdir()
    with claim_folder(aside, "run", {}) as folder:
        write_json(aside / "results.json", results | {"notes": [], "provenance": _PROVENANCE})
        folder.finish({})
    shutil.copytree(aside, run, dirs_exist_ok=True)


_PROVENANCE = {"model": "none", "fingerprints": {}, "strict_yes_no": False, "stages": {}}


def _resume_training(pairs: Path, model: Path, out: Path) -> float:
    """Seconds until a stopped run has saved a further step."""

    def latest() -> int:
        return max((int(p.name) for p in out.glob("checkpoints/*") if p.name.isdigit()), default=0)

    train = "train", "--pairs", pairs, "--model", model, "--checkpoint-seconds", 0, "--out", out
    timed_commands.interrupt(latest, *train)
    stopped = latest()
    return timed_commands.interrupt(lambda: latest() > stopped, *train)


def _lines_in(path: Path) -> int:
    return path.read_bytes().count(b"\n") if path.exists() else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trajectories", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    options = parser.parse_args()
    steps = {*options.steps, *["mine-index"] * ("resume-train" in options.steps)}
    with tempfile.TemporaryDirectory() as scratch:
        agent_script.write_tokenizer(tokenizer := Path(scratch, "tokenizer"))
        workloads.write_random_model(model := Path(scratch, "model"), "tiny")
        for count in options.trajectories:
            with tempfile.TemporaryDirectory(dir=scratch) as work:
                measure(count, list(steps), Path(work), tokenizer, model)


if __name__ == "__main__":
    main()
