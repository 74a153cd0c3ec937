"""Times an encoder's forward and backward pass on a GPU, for each candidate size of each kernel.

It changes one constant of `criticr_jax.models.kernels` at a time, and prints each row as it ends.
The row "separate activation" runs the MLP as cuBLAS products with one elementwise pass between
them, in place of the kernels' epilogues.
"""

import argparse
import dataclasses
import timeit
import unittest.mock
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import jax
import numpy as np
import workloads

from criticr_jax.models.encoder import Encoder
from criticr_jax.models.encoder_config import BERT_BASE, EncoderConfig, weight_shapes
from criticr_jax.models.kernels import attention, mlp, norm
from criticr_jax.models.kernels.operations import TritonOperations
from criticr_jax.models.operations import XlaOperations
from criticr_jax.models.packing import Stream, StreamShape, pack
from criticr_jax.models.runtime import Compute, compile_function
from criticr_jax.models.tokens import Tokens

_BASE = dataclasses.replace(BERT_BASE, layers=2, vocabulary=64)
_STELLA = dataclasses.replace(
    _BASE, width=1024, heads=16, kv_heads=16, mlp_width=4096, gated=True, rope_base=1e4
)
# Each size with the batch of its benchmark.
SIZES = {"base": (_BASE, 128), "stella": (_STELLA, 32)}
_ATTENTION_CHANGES = [
    {"BLOCK_COLUMNS": columns, "num_stages": stages} for columns in (32, 64) for stages in (1, 2, 3)
]
_NORM_CHANGES = [{"BLOCK_ROWS": 1, "num_warps": 2}, {"BLOCK_ROWS": 4, "num_warps": 8}]
_MLP_CHANGES = [
    *({"num_warps": 8, "maxnreg": 128, "SUBTILES": count} for count in (1, 2, 4)),
    *({"SUBTILES": count} for count in (2, 4)),
    {"BLOCK_DEPTH": 32, "num_stages": 4, "maxnreg": 168, "SUBTILES": 4},
    {"BLOCK_ROWS": 256, "num_warps": 8, "num_stages": 4},
]


def main() -> None:
    """Prints the time of one layer for the present constants, and then for each candidate."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="base")
    config, batch_size = SIZES[parser.parse_args().size]
    stream = create_stream(batch_size)
    for name, patch in list_candidates(config):
        with patch:
            seconds = time_layer(config, Compute("gpu", bfloat16=True, triton=True), stream)
        print(f"{seconds * 1e6:7.0f} us  {name}", flush=True)


def list_candidates(config: EncoderConfig) -> Iterator[tuple[str, AbstractContextManager]]:
    """Yields each candidate's name, and a context in which it is in effect."""
    yield "present constants", nullcontext()
    yield (
        "separate activation",
        unittest.mock.patch.object(TritonOperations, "apply_mlp", XlaOperations.apply_mlp),
    )
    for module, constant, candidates in [
        (mlp, "GATED_FORWARD_BLOCKS" if config.gated else "FORWARD_BLOCKS", _MLP_CHANGES),
        (mlp, "BACKWARD_BLOCKS", _MLP_CHANGES),
        (attention, "FORWARD_BLOCKS", _ATTENTION_CHANGES),
        (attention, "BACKWARD_BLOCKS", _ATTENTION_CHANGES),
        (norm, "FORWARD_BLOCKS", _NORM_CHANGES),
        (norm, "BACKWARD_BLOCKS", [*_NORM_CHANGES, {"BLOCK_ROWS": 1, "program_count": 792}]),
    ]:
        for changes in candidates:
            name = f"{module.__name__.rpartition('.')[2]}.{constant} | {changes}"
            yield name, unittest.mock.patch.dict(getattr(module, constant), changes)


def create_stream(batch_size: int) -> Stream:
    """Packs `batch_size` queries and twice as many passages, with natural lengths."""
    random, counts = np.random.default_rng(0), {"query": batch_size, "natural": 2 * batch_size}
    drawn = [random.choice(workloads.LENGTHS[kind], count) for kind, count in counts.items()]
    lengths = np.sort(np.concatenate(drawn))[::-1]
    token_ids = random.integers(_BASE.vocabulary, size=lengths.sum())
    tokens = Tokens(token_ids, lengths, np.cumsum(lengths) - lengths, np.zeros_like(lengths))
    return pack(tokens, np.arange(len(lengths)), StreamShape(len(token_ids), len(lengths)))


def time_layer(config: EncoderConfig, compute: Compute, stream: Stream, repeats: int = 50) -> float:
    """Returns the seconds of a forward and backward pass with dropout, divided by the layers."""
    random = np.random.default_rng(0)
    weights = {
        name: 0.03 * random.standard_normal(shape, np.float32) + name.endswith("scale")
        for name, shape in weight_shapes(config).items()
    }

    def compute_loss(weights: dict, stream: Stream) -> jax.Array:
        states = Encoder(config, weights, compute)(stream, np.uint32(0))
        return (states.astype("float32") ** 3).sum()

    # A kernel's traced passes are cached, with the constants that they were traced under.
    jax.clear_caches()
    differentiate = compile_function(jax.grad(compute_loss))
    inputs = jax.device_put((weights, stream))

    def run_passes() -> None:
        jax.block_until_ready([differentiate(*inputs)["norm.scale"] for _ in range(repeats)])

    return min(timeit.repeat(run_passes, number=1, repeat=3)) / repeats / config.layers


if __name__ == "__main__":
    main()
