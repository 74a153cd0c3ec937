"""Compiles whole training steps for GPUs that are not present."""

import dataclasses
import subprocess
import unittest.mock

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType
from jax_triton import triton_lib
from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability

from criticr_jax.models.architectures import read_architecture
from criticr_jax.models.kernels import launch, pooling, ptx_cache
from criticr_jax.models.packing import Stream
from criticr_jax.models.runtime import Compute
from criticr_jax.training.mesh import AXES, Placement
from tests import tiny
from tests.training.test_programs import step

BERT_BASE_CONFIG = {
    "model_type": "bert",
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "vocab_size": 30522,
    "max_position_embeddings": 512,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
}
MODELS = {"bert": BERT_BASE_CONFIG, "stella": tiny.STELLA_CONFIG, "qwen3": tiny.QWEN3_CONFIG}
# What one block may have on compute capabilities 8.6, 8.9 and 12.0, which have the least.
MAX_SHARED_BYTES = 99 * 1024


@pytest.fixture
def launcher(monkeypatch, tmp_path):
    """Triton compiles each kernel to PTX. Only jaxlib's launcher, which needs CUDA, is a mock."""
    launcher = unittest.mock.MagicMock()
    launcher.TritonKernelCall.return_value.to_proto.side_effect = lambda name, _: name.encode()
    monkeypatch.setattr(triton_lib, "triton_kernel_call_lib", launcher)
    monkeypatch.setattr(ptx_cache, "get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(
        launch, "get_compute_capability", lambda: launcher.get_compute_capability() / 10
    )
    launcher.TritonKernel.side_effect = lambda *fields: fields
    # jax-triton's own cache would hand these mocks to later tests.
    monkeypatch.setattr(triton_lib.TritonFunction, "_kernel_cache", kernel_cache := {})
    launcher.kernel_cache = kernel_cache
    return launcher


@pytest.fixture
def lower_step(launcher, monkeypatch, tmp_path):
    def lower(model, compute_capability, *, parts=1, changes=None, **options):
        launcher.get_compute_capability.return_value = compute_capability
        tiny.write_json(tmp_path / "config.json", MODELS[model])
        encoder = dataclasses.replace(read_architecture(tmp_path)[1], **changes or {})
        placement = Placement(AbstractMesh((8 // parts, parts), AXES, (AxisType.Auto,) * 2))
        compute = Compute("gpu", bfloat16=True, triton=True)
        function, arguments = step(
            encoder, compute, placement, queries=64, rows=30, length=100, **options
        )
        program = function.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
        kernels = {call.args[0] for call in launcher.TritonKernelCall.call_args_list}
        return program, kernels

    return lower


@pytest.mark.parametrize("compute_capability", [80, 90])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("bert", {}),
        ("stella", {"chunks": 4}),
        ("qwen3", {"parts": 8, "remat": True}),
        ("qwen3", {"parts": 8, "changes": {"head_width": 256}}),
    ],
    ids=["bert", "stella-cached", "qwen3-remat", "wide-heads"],
)
def test_a_training_step_compiles(lower_step, tmp_path, compute_capability, model, options):
    program, kernels = lower_step(model, compute_capability, **options)
    assert "cudnn" not in program
    assert {fields[0] for fields in kernels} >= {
        f"_{operation}_{direction}_kernel"
        for operation in ("attention", "norm", "mlp")
        for direction in ("forward", "backward")
    }
    for name, _, _, shared_bytes, ptx, _, _, *scratch in kernels:
        (tmp_path / "kernel.ptx").write_text(ptx)
        # The assembler for Hopper and later is the one that reads CUDA 13's PTX.
        target = f"--gpu-name={sm_arch_from_capability(compute_capability)}"
        subprocess.run([get_ptxas(90).path, target, "kernel.ptx"], cwd=tmp_path, check=True)
        # Global scratch memory would be allocated at every launch.
        assert shared_bytes <= MAX_SHARED_BYTES and not scratch, name


def test_a_later_process_reads_its_kernels_from_the_cache(launcher, monkeypatch, tmp_path):
    def compile_pooling(compute_capability, width):
        launcher.get_compute_capability.return_value = compute_capability
        # As in a new process.
        launcher.kernel_cache.clear()
        inputs = jnp.ones((9, width)), jnp.ones(9), Stream(*[jnp.ones(9, int)] * 6)
        traced = jax.jit(lambda: pooling.sum_by_text(*inputs)).trace()
        traced.lower(lowering_platforms=("cuda",))
        return launcher.TritonKernel.call_args.args

    spy = unittest.mock.Mock(wraps=ptx_cache._compile_to_ptx)
    monkeypatch.setattr(ptx_cache, "_compile_to_ptx", spy)
    expected = compile_pooling(80, 32)
    assert compile_pooling(80, 32) == expected and spy.call_count == 1
    next(tmp_path.glob("kernels/*.json")).write_text("{damaged")
    assert compile_pooling(80, 32) == expected and spy.call_count == 2
    assert expected[4] not in (compile_pooling(90, 32)[4], compile_pooling(80, 48)[4])
