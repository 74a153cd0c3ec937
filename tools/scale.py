"""Measures a very large batch and very large indexes, beside what `criticr plan` expects of them.

Each command runs as a user runs it, in a process of its own. Results are JSON lines.
"""

import argparse
import contextlib
import json
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import mixtures
import numpy as np
import timed_commands
import workloads

from criticr_jax.data.question_files import read_questions
from criticr_jax.data.questions import write_questions

_GIB = 2**30
_PLAIN_BATCH = 128
_MOST_QUESTIONS = 1000


def measure_batch(options: argparse.Namespace, work: Path) -> None:
    model = options.model or work / "model"
    if not options.model:
        workloads.write_random_model(model, options.size)
    rates = []
    for size, steps in ((_PLAIN_BATCH, options.plain_steps), (options.batch_size, 3)):
        texts = workloads.passages(2 * size * steps, options.lengths, options.corpus)
        # A batch encodes a repeated passage once, which would flatter a large one.
        texts = [f"{row} {text}" for row, text in enumerate(texts)]
        workloads.write_pairs(pairs := work / f"pairs-{size}.jsonl", texts)
        workloads.write_corpus(corpus := work / f"corpus-{size}.jsonl", texts)
        common, out = (
            ("--model", model, "--batch-size", size, "--validation-fraction", 0),
            work / f"run-{size}",
        )
        plan = _plan(work, corpus, *common, "--epochs", 1, "--assume-pairs", size * steps)["train"]
        arguments = "--pairs", pairs, "--epochs", 1, "--out", out
        with _watching_disk(out) as disk:
            result, _, peak = timed_commands.run("train", *common, *arguments)
        rates.append(size / result["seconds_per_step"])
        timed_commands.print_figures(
            batch_size=size,
            pairs_per_second=rates[-1],
            share_of_plain=rates[-1] / rates[0],
            **result["layout"],
            compiled_device_gib=result["device_memory"] / _GIB,
            planned_device_gib=plan["device_memory"] / _GIB,
            **_beside_plan(plan, peak, max(disk)),
        )


def measure_index(options: argparse.Namespace, work: Path) -> None:
    model, real = ("--model", options.model), options.vectors or work / "real.npy"
    if not options.vectors:
        timed_commands.run("encode", *model, "--corpus", options.corpus, "--out", real)
    asked = read_questions(options.questions, need_answers=False)
    asked = asked[:: -(-len(asked) // _MOST_QUESTIONS)]
    write_questions(questions := work / "asked.jsonl", asked)
    workloads.write_corpus(work / "asked-texts.jsonl", [question.question for question in asked])
    timed_commands.run(
        "encode", *model, "--corpus", work / "asked-texts.jsonl", "--out", work / "asked.npy"
    )
    for rows in options.rows:
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            corpus, vectors, out = (Path(scratch, name) for name in ("c.jsonl", "v.npy", "index"))
            mixtures.write(options.corpus, real, rows, corpus, vectors)
            plan = _plan(work, corpus, *model, "--kind", "scann")
            given = "--corpus", corpus, "--vectors", vectors, "--no-check-vectors"
            built, seconds, peak = timed_commands.run(
                "index", *model, *given, "--kind", "scann", "--out", out
            )
            timed_commands.print_figures(
                rows=rows,
                build_seconds=seconds,
                parts=built["scann_parts"],
                **_beside_plan(plan["index"], peak, _size(out)),
            )
            truth = mixtures.true_neighbours(vectors, np.load(work / "asked.npy"), 10)
            for k in (1, 10):
                search = "search", "--index", out, "--questions", questions, "--k", k
                found, seconds, peak = timed_commands.run(*search)
                shared = [
                    len({int(hit["id"]) for hit in hits} & set(true[:k]))
                    for hits, true in zip(found, truth.tolist(), strict=True)
                ]
                timed_commands.print_figures(
                    rows=rows,
                    questions=len(asked),
                    **next(tuning for tuning in built["scann"] if tuning["k"] == k),
                    recall_on_questions=np.mean(shared) / k,
                    load_and_search_seconds=seconds,
                    host_gib=peak / _GIB,
                    planned_host_gib=plan["collect"]["host_memory"] / _GIB,
                )


def measure_encoding(options: argparse.Namespace, work: Path) -> None:
    model = options.model or work / "model"
    if not options.model:
        workloads.write_random_model(model, options.size)
    for rows in options.rows:
        corpus, out = work / f"corpus-{rows}.jsonl", work / f"index-{rows}"
        workloads.write_corpus(corpus, workloads.passages(rows, options.lengths, options.corpus))
        common = "--model", model, "--kind", "exact"
        plan = _plan(work, corpus, *common)["index"]
        _, seconds, peak = timed_commands.run("index", *common, "--corpus", corpus, "--out", out)
        timed_commands.print_figures(
            rows=rows, per_second=rows / seconds, **_beside_plan(plan, peak, _size(out))
        )


def _plan(work: Path, corpus: Path, *arguments: object) -> dict:
    rows = [{"question": f"Who wrote book {number}?", "answer": "A"} for number in range(10)]
    (questions := work / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = "--corpus", corpus, "--questions", questions, "--reasoner", "builtin"
    return timed_commands.run("plan", *data, *arguments)[0]["stages"]


@contextlib.contextmanager
def _watching_disk(out: Path) -> Iterator[list[int]]:
    """Old checkpoints are deleted, so the end does not show the peak."""
    sizes, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(_size(out))

    threading.Thread(target=watch, daemon=True).start()
    yield sizes
    done.set()


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _beside_plan(plan: dict, peak: int, disk: int) -> dict:
    sizes = {
        "host_gib": peak,
        "planned_host_gib": plan["host_memory"],
        "disk_gib": disk,
        "planned_disk_gib": plan["disk"],
    }
    return {name: size / _GIB for name, size in sizes.items()}


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = parser.add_subparsers(required=True)
    batch = kinds.add_parser("batch", help=f"A large batch, against one of {_PLAIN_BATCH}.")
    batch.set_defaults(measure=measure_batch)
    batch.add_argument("--batch-size", type=int, default=4096)
    batch.add_argument("--plain-steps", type=int, default=20)
    encode = kinds.add_parser("encode", help="Memory as the corpus grows.")
    encode.set_defaults(measure=measure_encoding)
    encode.add_argument("--rows", type=int, nargs="+", default=[20_000, 80_000])
    for kind in (batch, encode):
        kind.add_argument("--model", help="In place of random weights.")
        kind.add_argument("--size", choices=workloads.SIZES, default="minilm")
        kind.add_argument("--corpus", type=Path, help="Real passages, in place of generated ones.")
        kind.add_argument("--lengths", choices=workloads.PASSAGE_LENGTHS, default="natural")
    index = kinds.add_parser("index", help="ScaNN over mixtures of real passages' vectors.")
    index.set_defaults(measure=measure_index)
    index.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    index.add_argument("--corpus", type=Path, required=True)
    index.add_argument("--vectors", type=Path, help="The corpus's, if already encoded.")
    index.add_argument("--questions", type=Path, nargs="+", required=True)
    index.add_argument("--rows", type=int, nargs="+", default=[500_000, 5_000_000])
    return parser.parse_args()


if __name__ == "__main__":
    chosen = _parse_options()
    with tempfile.TemporaryDirectory() as folder:
        # An empty compile cache, so that time and memory are those of a first run.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(folder, "compiled"))
        chosen.measure(chosen, Path(folder))
