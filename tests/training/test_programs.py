"""What the compiled step moves and holds. No test here runs it."""

import math
import re

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType

from criticr_jax.models.architectures import read_architecture
from criticr_jax.models.encoder import Encoder
from criticr_jax.models.encoder_config import weight_shapes
from criticr_jax.models.heads import Dense, EmbeddingModel
from criticr_jax.models.layers import Linear
from criticr_jax.models.machine import GIB, Machine
from criticr_jax.models.packing import Band, Stream
from criticr_jax.models.runtime import Compute, compiling_for
from criticr_jax.training.batches import Batch
from criticr_jax.training.contrastive import contrastive_objective
from criticr_jax.training.layout import Layout, StepSize
from criticr_jax.training.mesh import AXES, Placement
from criticr_jax.training.settings import TrainingSettings
from criticr_jax.training.update import Update, program_memory
from tests import tiny

SMALL = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512, "vocab_size": 1000}
_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def stella(folder, **changes):
    tiny.write_json(folder / "config.json", tiny.STELLA_CONFIG | changes)
    return read_architecture(folder)[1]


def step(encoder, compute, placement, *, queries, rows, length, chunks=1, remat=False):
    """The step and its arguments, as shapes. Each stream has `rows` texts of one length."""

    def shape(*sizes, dtype="int32"):
        return jax.ShapeDtypeStruct(sizes, dtype, sharding=placement.by_row)

    def weight(*sizes):
        return jax.ShapeDtypeStruct(sizes, "float32")

    weights = {name: weight(*sizes) for name, sizes in weight_shapes(encoder).items()}
    head = Dense(Linear(weight(encoder.width, 768), weight(768)), "Identity")
    graph, state = nnx.split(
        EmbeddingModel(Encoder(encoder, weights, compute), "mean", [head], True)
    )
    streams, settings = placement.devices * chunks, TrainingSettings()
    tokens, each_row = shape(streams, rows * length), shape(streams, rows)
    stream = Stream(tokens, tokens, tokens, each_row, each_row, each_row)
    if not compute.triton:
        bands = (Band(shape(streams, rows, length), each_row),)
        stream = stream._replace(cells=tokens, bands=bands)
    batch = Batch(
        stream,
        queries=shape(queries),
        positives=shape(queries),
        negatives=shape(queries, 3),
        is_query=shape(queries, dtype=bool),
        competes=shape(queries, queries, dtype=bool),
        is_negative=shape(queries, 3, dtype=bool),
    )
    objective = contrastive_objective(graph, settings, placement, remat=remat)
    update = Update(objective, nnx.to_pure_dict(state), settings, 100, placement)
    return update.function, (update.state_shapes, batch, np.int32(1))


def compiled(encoder, parts, devices=8, **sizes):
    placement = Placement.on(jax.devices()[:devices], parts)
    function, arguments = step(encoder, Compute("cpu", False), placement, queries=40, **sizes)
    with compiling_for(devices):
        return function.lower(*arguments).compile()


def crossing(program):
    """Each collective, with the shape of every array that it gives."""
    return sorted(
        (kind, tuple(int(size) for size in sizes.split(",") if size))
        for arrays, kind in _COLLECTIVE.findall(program.as_text())
        for sizes in re.findall(r"\w+\[([\d,]*)\]", arrays)
    )


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return stella(tmp_path_factory.mktemp("small"), **SMALL)


@pytest.fixture(scope="module")
def programs(encoder):
    return {parts: compiled(encoder, parts, rows=5, length=7) for parts in (1, 8)}


@pytest.mark.parametrize("parts", [1, 8])
def test_only_embeddings_weights_and_gradients_cross_devices(encoder, programs, parts):
    short, long = programs[parts], compiled(encoder, parts, rows=5, length=77)
    # Eleven times the tokens take more memory, and add nothing to what crosses.
    assert program_memory(long) > program_memory(short) + 24 * 350 * 256 * 4
    assert crossing(long) == crossing(short)
    whole = [*weight_shapes(encoder).values(), (256, 768), (768,)]
    of_weights = {math.prod(shape) // n for shape in whole for n in (1, parts, 24, 24 * parts)}
    # All 40 texts' or queries' embeddings, a query's rows among them, or a mean.
    of_batch = {40 * 768, 5 * 768, 40, 1}
    sizes = {math.prod(shape) for _, shape in crossing(short)}
    assert 40 * 768 in sizes and sizes <= of_weights | of_batch
    assert ("reduce-scatter" in dict(crossing(short))) == (parts > 1)


def test_full_sharding_divides_the_state_and_never_joins_all_layers(encoder, programs):
    copied, split = (programs[parts].memory_analysis() for parts in (1, 8))
    state = 12 * encoder.parameters
    assert copied.argument_size_in_bytes == pytest.approx(state, rel=0.03)
    assert split.argument_size_in_bytes == pytest.approx(state / 8, rel=0.07)
    assert split.temp_size_in_bytes < 4 * encoder.parameters < copied.temp_size_in_bytes
    assert program_memory(programs[8]) < 0.22 * program_memory(programs[1])


@pytest.mark.parametrize(("chunks", "remat"), [(1, False), (8, False), (1, True)])
def test_chunks_and_remat_save_the_memory_that_the_estimate_says(encoder, chunks, remat):
    program = compiled(encoder, 1, 1, rows=64 // chunks, length=128, chunks=chunks, remat=remat)
    machine = Machine(platform="cpu", hosts=1, devices_per_host=1, device_memory=0, host_memory=0)
    size = StepSize(
        encoder=encoder, machine=machine, bfloat16=False, queries=40, tokens=8192, longest=128
    )
    layout = Layout(parts=1, tokens_per_chunk=8192 // chunks, remat=remat)
    assert size.device_memory(layout) == pytest.approx(program_memory(program), rel=0.25)
    assert (program_memory(program) < GIB) == (chunks > 1 or remat)


def test_stellas_step_lowers_for_256_tpu_devices(tmp_path):
    encoder = stella(tmp_path)
    pod = Machine(
        platform="tpu", hosts=64, devices_per_host=4, device_memory=15 * GIB, host_memory=0
    )
    size = StepSize(
        encoder=encoder, machine=pod, bfloat16=True, queries=2048, tokens=500_000, longest=512
    )
    layout = next(size.layouts(TrainingSettings()))
    assert encoder.parameters > 430e6 and layout.parts == 64 and not layout.remat
    mesh = AbstractMesh((256 // layout.parts, layout.parts), AXES, (AxisType.Auto,) * len(AXES))
    placement = Placement(mesh)
    function, arguments = step(
        encoder, Compute("tpu", True), placement, queries=2048, rows=5, length=512
    )
    exported = jax.export.export(function, platforms=["tpu"])(*arguments)
    program = exported.mlir_module()
    assert exported.nr_devices == 256
    assert program.count("@tpu_custom_call") == 3 and "stablehlo.reduce_scatter" in program
