"""Training, encoding and a stopper's regressor, each beside its peers."""

import argparse
import dataclasses
import functools
import os
import shutil
import sys
import tempfile
import unittest.mock
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import contenders
import hardware
import numpy as np
import peer_training
import processes
import regressor_contenders
import workloads
from workspace import Workspace

_LOOPS = {
    "padded": "Padded",
    "unpadded": "Unpadded",
    "unpadded-by-column": "UnpaddedByColumn",
    "compiled": "Compiled",
}
PEERS = {
    "stopper": ("default", "bfloat16", "unpadded"),
    "train": ("default", "bfloat16", "merged", *_LOOPS, "cached"),
    "encode": ("default", "bfloat16", "unpadded"),
}
_SAMPLE_TEXTS, _LARGE_BATCH = 32, 4096
# With no padding, a larger batch wastes nothing, and keeps the tokenizer's threads busy.
_UNPADDED_ENCODING_BATCH = 1024
_START_TIMES = "start_seconds", "first_step_seconds", "seconds_to_first_step"


class Contest(NamedTuple):
    """One measurement of ours, and the peers that it is compared with."""

    work: str
    ours: Callable
    unit: str
    peers: dict[str, Callable]
    """Those that suit the device."""
    batch_size: int = 1
    steps: int = 1


def add_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options of these contests."""
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--steps", type=int, help="Of ours. The slower peers run a third as many.")
    parser.add_argument("--warm-start", action="store_true", help="Also start with a full cache.")
    parser.add_argument(
        "--compile-by-layer",
        action="store_true",
        help="In train-compiled, compile one layer for all: a faster start and a slower step.",
    )
    parser.add_argument(
        "--peers-only",
        action="store_true",
        help="Run train's, encode's and stopper's peers alone, as to fill torch.compile's cache.",
    )


def run_contests(
    chosen: Mapping[str, Sequence[str]], options: argparse.Namespace, workspace: Workspace
) -> Iterator[dict]:
    """Yields a result for each chosen peer that suits the device, as soon as it has run."""
    for contest in _contests(workspace.device, options):
        peers = {name: peer for name, peer in contest.peers.items() if name in chosen[contest.work]}
        if peers:
            with workspace.report_failure(contest.work), tempfile.TemporaryDirectory() as scratch:
                contest = contest._replace(peers=peers)
                yield from _run_contest(contest, Path(scratch), options, workspace)


def _run_contest(
    contest: Contest, directory: Path, options: argparse.Namespace, workspace: Workspace
) -> Iterator[dict]:
    device, model = workspace.device, workspace.get_model(options)
    job, amount, operations = _prepare(contest, model, directory, options, device)
    size = options.model or workloads.chosen_size(options, device.is_accelerator)
    inputs = f"{size}, {options.corpus.name if options.corpus else options.lengths}, {amount}"
    if not options.peers_only:
        ours, our_vectors = _measure_ours(contest, job, options, workspace)
        # Printed now, so that it is not lost if every peer fails.
        _print_side(f"{contest.work}, ours [{inputs}]", ours)
    # One list for all of the contest's results, so that it also holds the later failures.
    failed_peers = []
    for short_name, contender in contest.peers.items():
        name = f"{contest.work}-{short_name}"
        peer_job, result = dataclasses.replace(job, out=job.out / short_name), None
        with workspace.report_failure(f"{name} [{inputs}]"):
            peer = workspace.run_torch(contenders.measure, contender, peer_job)
            _print_side(f"{name}, peer [{inputs}]", peer)
            if options.peers_only:
                continue
            peer_vectors = np.load(peer_job.out / "vectors.npy")
            least_cosine = contenders.check_same_vectors(our_vectors, peer_vectors)
            result = contenders.compare(name, device.name, inputs, contest.unit, ours, peer)
        if result is None:
            failed_peers.append(name)
            continue
        yield device.add_shares(result, operations) | {
            "least_cosine": least_cosine,
            "contest": f"{contest.work}: {inputs}",
            "failed_peers": failed_peers,
        }


def _print_side(label: str, details: dict) -> None:
    rounded = {k: round(v, 2) if isinstance(v, float) else v for k, v in details.items()}
    print(f"{label}: {rounded}", file=sys.stderr, flush=True)


def _contests(device: hardware.Device, options: argparse.Namespace) -> list[Contest]:
    on_gpu, partial = device.is_accelerator, functools.partial
    # Flash attention needs a GPU with bfloat16.
    can_unpad = on_gpu and device.has_bfloat16

    def in_each_precision(peer: Callable, **best: int) -> dict[str, Callable]:
        # Emulated, bfloat16 is nobody's best setting.
        narrow = {"bfloat16": partial(peer, bfloat16=True, **best)} if device.has_bfloat16 else {}
        return {"default": peer} | narrow

    at_once = 256 if on_gpu else 32
    trainers = in_each_precision(peer_training.run_trainer)
    encoders = in_each_precision(contenders.peer_encode, batch_size=at_once)
    regressors = in_each_precision(regressor_contenders.peer_regressor)
    if can_unpad:
        trainers["merged"] = partial(trainers["bfloat16"], unpadded=True)
        styles = _LOOPS | ({"compiled": "CompiledByLayer"} if options.compile_by_layer else {})
        trainers |= {name: partial(peer_training.run_loop, style=s) for name, s in styles.items()}
        encoders["unpadded"] = partial(
            encoders["bfloat16"], unpadded=True, batch_size=_UNPADDED_ENCODING_BATCH
        )
        regressors["unpadded"] = partial(regressors["bfloat16"], unpadded=True)
    cached = partial(
        peer_training.run_trainer,
        bfloat16=device.has_bfloat16,
        mini_batch=at_once,
        unpadded=can_unpad,
    )
    plain = options.batch_size or (128 if on_gpu else 64), options.steps or (100 if on_gpu else 8)
    large = options.batch_size or _LARGE_BATCH, options.steps or (6 if on_gpu else 1)
    # On two cores it takes half an hour.
    with_cache = {"cached": cached} if on_gpu or "train-cached" in options.names else {}
    return [
        Contest("stopper", regressor_contenders.our_regressor, "examples/s", regressors, *plain),
        Contest("train", contenders.our_train, "pairs/s", trainers, *plain),
        Contest("train", contenders.our_train, "pairs/s", with_cache, *large),
        Contest("encode", contenders.our_encode, "passages/s", encoders),
    ]


def _prepare(
    contest: Contest,
    model: str,
    directory: Path,
    options: argparse.Namespace,
    device: hardware.Device,
) -> tuple[contenders.Job, str, float]:
    """Also gives the job's size in words, and the operations that one item needs."""
    job = contenders.Job(
        model=model,
        corpus=directory / "corpus.jsonl",
        sample=directory / "sample.jsonl",
        pairs=directory / "pairs.jsonl",
        batch_size=contest.batch_size,
        peer_steps=max(1, contest.steps // 3),
        warm_up_steps=min(contest.steps - 1, 2 if device.is_accelerator else 1),
        out=directory,
        kernels=options.kernels,
    )
    count, words = 2 * contest.steps * contest.batch_size, f"batch {contest.batch_size:,}"
    if contest.work == "encode":
        count = _get_passage_count(options, device)
        words = f"{count:,} passages"
    texts = workloads.passages(count, options.lengths, options.corpus)
    operations = functools.partial(hardware.operations_per_text, model)
    if contest.work == "encode":
        workloads.write_corpus(job.corpus, texts)
        return job, words, operations(texts)
    # The same for every --lengths, so that our side encodes it once for each model.
    workloads.write_corpus(job.sample, workloads.passages(_SAMPLE_TEXTS, "natural", options.corpus))
    workloads.write_pairs(job.pairs, texts)
    rows = contenders.read_lines(job.pairs)
    # The backward pass takes twice the forward one's.
    if contest.work == "stopper":
        return job, words, 3 * operations([f"{row['query']} {row['pos'][0]}" for row in rows])
    columns = [text for row in rows for text in (row["query"], *row["pos"], *row["neg"])]
    return job, words, 3 * len(columns) / len(rows) * operations(columns)


def _get_passage_count(options: argparse.Namespace, device: hardware.Device) -> int:
    return options.passages or (50_000 if device.is_accelerator else 2000)


def _measure_ours(
    contest: Contest, job: contenders.Job, options: argparse.Namespace, workspace: Workspace
) -> tuple[dict, np.ndarray]:
    """Returns our side's measurements, and the vectors that each peer must match."""
    vectors_path = job.out / "vectors.npy"
    if contest.work == "encode":
        count = _get_passage_count(options, workspace.device)
        vectors_path = workspace.get_vectors_path(job.model, count, options)
    elif contest.work == "train":
        vectors_path = workspace.get_path("sample.npy", job.model, options.corpus, job.kernels)
        if vectors_path.exists():
            job = dataclasses.replace(job, sample=None)
    ours = _run(contest.ours, job, "ours")
    if (written_path := job.out / "ours" / "vectors.npy").exists():
        shutil.move(written_path, vectors_path)
    if options.warm_start:
        with workspace.report_failure(f"{contest.work}'s warm start"):
            again = _run(contest.ours, dataclasses.replace(job, sample=None), "again")
            ours |= {f"warm_{name}": again[name] for name in _START_TIMES if name in again}
    return ours, np.load(vectors_path)


def _run(contender: Callable, job: contenders.Job, name: str) -> dict:
    """Runs our side in a new interpreter, whose caches are empty at a contest's first call."""
    from huggingface_hub import constants

    (cache_directory := job.out / "cache").mkdir(exist_ok=True)
    environment = {
        "JAX_COMPILATION_CACHE_DIR": str(cache_directory / "xla"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        # The outcome of the kernels' self-check is cached here.
        "XDG_CACHE_HOME": str(cache_directory),
        "TRITON_CACHE_DIR": str(cache_directory / "triton"),
        "CUDA_CACHE_PATH": str(cache_directory / "cuda"),
        # XDG_CACHE_HOME would otherwise move this too, and a hub model would be downloaded again.
        "HF_HOME": constants.HF_HOME,
    }
    job = dataclasses.replace(job, out=job.out / name)
    with unittest.mock.patch.dict(os.environ, environment):
        return processes.run_in_child(contenders.measure, contender, job)
