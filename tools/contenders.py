"""The sides of the benchmarks. Every one runs in a process of its own, and returns its rate.

A contender also saves its vectors of the same few texts, so that the sides can be compared.
"""

import dataclasses
import json
import re
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np


class MismatchError(Exception):
    """The two sides did not compute the same result."""


@dataclasses.dataclass(frozen=True)
class Job:
    """The inputs of one side of a contest."""

    model: str
    corpus: Path
    sample: Path | None
    """Texts whose vectors are compared. None if this side has already encoded them."""
    pairs: Path
    batch_size: int
    peer_steps: int
    warm_up_steps: int
    """The peer's. With none, each side is timed on its first step, and ours includes compiling."""
    out: Path
    kernels: str | None = None
    """Ours. None leaves the default."""


def measure(contender: Callable[[Job], dict], job: Job) -> dict:
    """Runs `contender` in a new `job.out`, and adds the peak host memory to its result."""
    job.out.mkdir()
    return contender(job) | host_memory()


def compare(name: str, device: str, inputs: str, unit: str, ours: dict, peer: dict) -> dict:
    """Returns one result of the JSON output."""
    rates = {"ours": ours["per_second"], "peer": peer["per_second"]}
    named = {"name": name, "device": device, "inputs": inputs, "unit": unit}
    details = {"our_details": ours, "peer_details": peer}
    return named | rates | {"ratio": rates["ours"] / rates["peer"]} | details


def rate(function: Callable, calls: Sequence, least_seconds: float) -> float:
    """Items a second, over whole passes through the calls."""
    started, items = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < least_seconds:
        for call in calls:
            function(call)
            items += len(call)
    return items / seconds


def check_same_vectors(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Returns the least cosine between the sides' rows, or raises `MismatchError`."""
    theirs = theirs / np.linalg.norm(theirs, axis=1, keepdims=True)
    least = float((ours * theirs).sum(1).min())
    # Random weights give every text much the same vector, so compare what sets texts apart too.
    centred = np.corrcoef((ours - ours.mean(0)).ravel(), (theirs - theirs.mean(0)).ravel())[0, 1]
    if not (least > 0.999 and centred > 0.98):
        raise MismatchError(f"the vectors differ (cosine {least:.4f}, centred {centred:.4f})")
    return least


def get_kernel_options(kernels: str | None) -> dict[str, str]:
    """Returns the keyword arguments for --kernels: none if it was not given."""
    return {"kernels": kernels} if kernels else {}


def our_encode(job: Job) -> dict:
    """Times `criticr_jax.encode`."""
    import criticr_jax

    def encode(out: Path) -> int:
        options = get_kernel_options(job.kernels)
        return criticr_jax.encode(model=job.model, corpus=job.corpus, out=out, **options)["rows"]

    return _time_twice(encode, job) | jax_memory()


def peer_encode(
    job: Job, bfloat16: bool = False, batch_size: int = 32, unpadded: bool = False
) -> dict:
    """Times sentence-transformers' `encode_document`."""
    details = {}

    def encode(out: Path) -> int:
        import unpadding

        texts = [row["contents"] for row in read_lines(job.corpus)]
        options = {"model_kwargs": {"dtype": "bfloat16"}} if bfloat16 else {}
        model = load_peer_model(job, **options)
        details["unpadded"] = unpadded and unpadding.enable_unpadding(model)
        np.save(out, model.encode_document(texts, batch_size=batch_size, normalize_embeddings=True))
        return len(texts)

    return _time_twice(encode, job) | details | torch_memory()


def our_train(job: Job) -> dict:
    """Times `criticr_jax.train`."""
    import criticr_jax

    options = get_kernel_options(job.kernels)
    started = time.time()
    result = criticr_jax.train(
        model=job.model,
        pairs=job.pairs,
        out=job.out / "run",
        epochs=1,
        batch_size=job.batch_size,
        validation_fraction=0,
        **options,
    )
    measured = our_timing(job, result, started)
    shutil.rmtree(job.out / "run")
    if job.sample:
        out = job.out / "vectors.npy"
        criticr_jax.encode(model=job.model, corpus=job.sample, out=out, **options)
    return measured


def our_timing(job: Job, result: dict, started: float) -> dict:
    """Splits the time since `started`, a `time.time()`, of a training run under `job.out`.

    `start_seconds` is all but the later steps. It is about the sum of `seconds_to_first_step`,
    which includes `first_step_seconds`, and `seconds_after_last_step`, the last checkpoint's.
    """
    ended = time.time()
    step = result["seconds_per_step"] or result["first_step_seconds"]
    step_ends = _read_step_end_times(job.out)
    details = {
        "first_step_seconds": result["first_step_seconds"],
        "seconds_to_first_step": step_ends[0] - started,
        "seconds_after_last_step": ended - step_ends[-1],
        "share_waiting_for_input": result["share_waiting_for_input"],
        "layout": result["layout"],
    }
    start = ended - started - step * (result["steps"] - 1)
    return timing(job, step, start) | details | jax_memory()


def _read_step_end_times(directory: Path) -> list[float]:
    """Upper bounds: the loop logs a step's loss once it has dispatched the next step."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    return sorted(
        event.wall_time
        for path in directory.rglob("events.out.tfevents.*")
        for event in LegacyEventFileLoader(str(path)).Load()
        if any(value.tag == "train/loss" for value in event.summary.value)
    )


def _time_twice(encode: Callable[[Path], int], job: Job) -> dict:
    """Both calls go from the files to vectors on disk. The first also imports and compiles."""
    seconds = []
    for name in ("first.npy", "vectors.npy"):
        started = time.perf_counter()
        rows = encode(job.out / name)
        seconds.append(time.perf_counter() - started)
    return {"per_second": rows / seconds[1], "start_seconds": max(0, seconds[0] - seconds[1])}


def timing(job: Job, seconds_per_step: float, start_seconds: float) -> dict:
    """Returns a training run's rate and start-up time."""
    return {"per_second": job.batch_size / seconds_per_step, "start_seconds": start_seconds}


def load_peer_model(job: Job, **options):
    """Loads `job.model` in sentence-transformers, with no attention dropout."""
    import sentence_transformers

    no_attention_dropout = {"attention_probs_dropout_prob": 0.0}
    return sentence_transformers.SentenceTransformer(
        job.model, config_kwargs=no_attention_dropout, **options
    )


def read_lines(path: Path) -> list[dict]:
    """Reads a JSON Lines file."""
    with path.open() as lines:
        return list(map(json.loads, lines))


def host_memory() -> dict:
    """Returns this process's peak resident memory."""
    # Unlike getrusage's peak, this one owes nothing to the parent process.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return {"peak_host_gib": int(peak) / 2**20}


def jax_memory() -> dict:
    """Returns JAX's peak memory on an accelerator."""
    import jax

    statistics = jax.local_devices()[0].memory_stats()
    return {"peak_device_gib": statistics["peak_bytes_in_use"] / 2**30} if statistics else {}


def torch_memory() -> dict:
    """Returns PyTorch's peak memory on a GPU."""
    import torch

    on_gpu = torch.cuda.is_available()
    return {"peak_device_gib": torch.cuda.max_memory_allocated() / 2**30} if on_gpu else {}
