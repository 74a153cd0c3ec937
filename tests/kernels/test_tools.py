"""The tuning and profiling tools, as far as they run with no GPU."""

import dataclasses
import types

import jax_triton
import pytest

from criticr_jax.models.runtime import Compute
from tests.kernels.interpreter import use_interpreter


@pytest.mark.parametrize("size", ["base", "stella"])
def test_a_candidate_reaches_the_kernels(tool, monkeypatch, size):
    tuner, executed, launches = tool("tune_kernels"), use_interpreter(monkeypatch), {}
    sizes = {"layers": 1, "width": 16, "heads": 1, "kv_heads": 1, "head_width": 16, "mlp_width": 16}
    config, call = dataclasses.replace(tuner.SIZES[size][0], **sizes), jax_triton.triton_call

    def record_launch(**arguments):
        launches[arguments["name"]] = arguments["backend_options"]
        return call(**arguments)

    monkeypatch.setattr(jax_triton, "triton_call", record_launch)
    monkeypatch.setitem(tool("workloads").LENGTHS, "natural", [5])
    _, (_, separate_activation), (name, eight_warps), *_ = tuner.list_candidates(config)
    arguments = config, Compute("gpu", bfloat16=False, triton=True), tuner.create_stream(1), 1
    with separate_activation:
        tuner.time_layer(*arguments)
    assert "_attention_backward_kernel" in executed and "_mlp_forward_kernel" not in executed
    with eight_warps:
        tuner.time_layer(*arguments)
    assert "'num_warps': 8" in name and launches["_mlp_forward_kernel"]["num_warps"] == 8
    assert launches["_mlp_backward_kernel"]["num_warps"] == 4


def test_a_profile_sums_one_programs_gpu_kernels(tool):
    def create_plane(name, *events):
        events = [
            types.SimpleNamespace(name=kernel, duration_ns=duration, stats=[("hlo_module", module)])
            for kernel, duration, module in events
        ]
        return types.SimpleNamespace(name=name, lines=[types.SimpleNamespace(events=events)])

    gpu = create_plane("/device:GPU:0", ("a", 1, "step"), ("a", 2, "step"), ("b", 4, "check"))
    trace = types.SimpleNamespace(planes=[gpu, create_plane("/host:CPU", ("a", 8, "step"))])
    assert tool("profile_kernels").sum_kernel_times(trace, "step") == {"a": 3}
