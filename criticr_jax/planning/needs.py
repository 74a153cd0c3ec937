"""Each stage's memory and disk. The constants are rough; `tools/scale.py` checks the totals."""

import dataclasses
from typing import Any

from criticr_jax.models.inference import ACCELERATOR_TOKEN_BUDGETS, CPU_TOKEN_BUDGETS
from criticr_jax.models.machine import GIB
from criticr_jax.planning.workload import Workload
from criticr_jax.retrieval.filling import SHARDS_PER_DEVICE
from criticr_jax.retrieval.sizing import IndexSize, fits_on_devices, searching_machine, sketch_bytes
from criticr_jax.training.layout import StepSize
from criticr_jax.training.serialization import serialize_layout

# Python, JAX and the compiler.
_PROCESS_BYTES = 0.6 * GIB
_TOKENISING_BYTES_PER_TOKEN = 150
_EXACT_SEARCH_WORK = {"cpu": 0.4 * GIB, "gpu": 2 * GIB, "tpu": 2 * GIB}
# In the paper's pairs, once oversampled.
_REJECTED_PER_PAIR = 0.6
# Orbax compresses a checkpoint to this share.
_COMPRESSED = 0.9
_TRAJECTORY_TEXT_BYTES = 4000
SEARCHES_PER_QUESTION = 2
ATTEMPTS_PER_SEARCH = 1.3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Needs:
    """In bytes: the peak on one device, the peak on one host, and the peak in --out."""

    device_memory: float = 0
    host_memory: float
    disk: float
    choices: dict[str, Any] = dataclasses.field(default_factory=dict)


def estimate_needs(work: Workload) -> dict[str, Needs]:
    size = IndexSize(work.passages, work.model.dimensions, work.config)
    searcher = searching_machine(work.machine, on_cpu=work.config.retrieves_on_cpu)
    kind = size.choose_kind(searcher)
    stages = {
        "index": _indexing(work, size, kind),
        "collect": _collecting(dataclasses.replace(work, machine=searcher), size, kind),
    }
    if work.experiment.trained:
        export = Needs(host_memory=_PROCESS_BYTES + 6 * _weights(work), disk=_weights(work))
        stages |= {"train": _training(work), "export": export}
    return stages


def _indexing(work: Workload, size: IndexSize, kind: str) -> Needs:
    """For one index. Those of other models are taken to be like it."""
    in_progress = SHARDS_PER_DEVICE * work.machine.devices_per_host * work.config.shard_rows
    per_row = work.passage_tokens * _TOKENISING_BYTES_PER_TOKEN + 12 * size.dimensions
    # Each passage's offset, and a digest of its id, twice.
    host = max(min(size.rows, in_progress) * per_row, 24 * size.rows)
    disk = size.rows * (work.passage_bytes + 8) + size.vector_bytes
    choices: dict[str, Any] = {"kind": kind, "storage": size.storage}
    if kind == "scann":
        host, disk = max(host, size.scann_build_memory), disk + size.scann_disk
        choices["scann_parts"] = size.scann_parts
    return _needs(work, _encoding_memory(work), host, disk, choices)


def _collecting(work: Workload, size: IndexSize, kind: str) -> Needs:
    """The retriever's memory, without the LLMs'; the disk of all collections."""
    machine = work.machine
    device, host = _encoding_memory(work), 0.0
    choices = {"search_on": machine.platform}
    if kind == "scann":
        host, choices["search_on"] = size.scann_search_memory, "cpu"
    else:
        resident = size.vector_bytes * fits_on_devices(size.vector_bytes, machine)
        choices["vectors"] = "in memory" if resident else "read again for each batch"
        host = sketch_bytes(size.rows, size.dimensions, size.vector_bytes, machine)
        device += resident / machine.devices_per_host
        device += min(_EXACT_SEARCH_WORK[machine.platform], 4 * size.vector_bytes)
    shown = SEARCHES_PER_QUESTION * (ATTEMPTS_PER_SEARCH + 1) * work.passage_bytes
    disk = sum(n * (arm.agent.k * shown + _TRAJECTORY_TEXT_BYTES) for arm, n in work.collections)
    return _needs(work, device, host, disk, choices)


def _training(work: Workload) -> Needs:
    config, machine = work.config, work.machine
    passages_per_pair = 1 + max(_REJECTED_PER_PAIR, config.index_negatives)
    pair_tokens = work.query_tokens + passages_per_pair * work.passage_tokens
    queries = min(config.batch_size, work.pairs)
    step = StepSize(
        encoder=work.model.encoder,
        machine=machine,
        bfloat16=work.bfloat16,
        triton=machine.platform == "gpu" and work.bfloat16 and config.kernels != "xla",
        queries=queries,
        tokens=int(queries * pair_tokens),
        longest=work.longest,
    )
    layout, state = next(step.layouts(config)), 3 * _weights(work)
    pair_bytes = work.pairs * passages_per_pair * work.passage_bytes
    # A checkpoint is copied to the hosts before it is written.
    host = state / machine.hosts + 3 * pair_bytes / machine.hosts + 12 * work.pairs * pair_tokens
    # The last two, the one being written, and an earlier best.
    steps = config.epochs_for(work.pairs) * (work.pairs // queries)
    checkpoints = min(3 + (config.validation_fraction > 0), steps)
    disk = pair_bytes + _weights(work) + checkpoints * _COMPRESSED * state
    choices = serialize_layout(layout)
    return _needs(work, step.device_memory(layout), host + _PROCESS_BYTES, disk, choices)


def _encoding_memory(work: Workload) -> float:
    encoder, on_cpu = work.model.encoder, work.machine.platform == "cpu"
    tokens = max(*(CPU_TOKEN_BUDGETS if on_cpu else ACCELERATOR_TOKEN_BUDGETS), work.longest)
    size = 2 if work.bfloat16 and not on_cpu else 4
    table = encoder.vocabulary * encoder.width
    activations = tokens * 4 * (8 * encoder.width + 3 * encoder.mlp_width)
    return 4 * table + size * (encoder.parameters - table) + activations


def _needs(
    work: Workload, device: float, host: float, disk: float, choices: dict[str, Any]
) -> Needs:
    host += _PROCESS_BYTES + _weights(work)
    if work.machine.platform == "cpu":
        device, host = 0, host + device * work.machine.devices_per_host
    return Needs(device_memory=device, host_memory=host, disk=disk, choices=choices)


def _weights(work: Workload) -> int:
    return 4 * work.model.encoder.parameters
