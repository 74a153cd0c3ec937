"""The kernels are selected only after they have matched XLA on the device."""

import dataclasses
import types

import jax
import jax_triton
import pytest

import criticr_jax
from criticr_jax.data.errors import CriticrError
from criticr_jax.models import runtime
from criticr_jax.models.architectures import read_architecture
from criticr_jax.models.encoder_config import BERT_BASE
from criticr_jax.models.kernels import mlp, selection
from criticr_jax.models.packing import Stream
from criticr_jax.models.runtime import Compute
from criticr_jax.models.settings import ComputeSettings
from tests import tiny
from tests.kernels.interpreter import use_interpreter


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return tiny.write_embedder(tmp_path_factory.mktemp("small"), num_attention_heads=1)


@pytest.fixture
def executed(monkeypatch, tmp_path):
    """The interpreter stands in for a GPU, with an empty cache. Lists the kernels that run."""
    monkeypatch.setattr(selection, "get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(selection, "find_unmet_requirement", lambda _: None)
    # Fewer tokens keep the interpreter quick.
    monkeypatch.setattr(selection, "_CHECKED_LENGTHS", selection._CHECKED_LENGTHS[-5:])
    for module in (runtime, selection):
        monkeypatch.setattr(module, "choose_compute", lambda _: Compute("gpu", bfloat16=False))
    return use_interpreter(monkeypatch)


def uses_triton(model, kernels="auto"):
    config = read_architecture(model)[1]
    return selection.select_compute(ComputeSettings(kernels=kernels), config).triton


def get_finding(kernels="auto", **settings):
    checks = criticr_jax.doctor(kernels=kernels, **settings)["checks"]
    return next(check for check in checks if check["check"] == "Triton kernels")


def break_compilation(monkeypatch):
    def fail(**_):
        raise RuntimeError("out of shared memory")

    monkeypatch.setattr(jax_triton, "triton_call", fail)


def test_correct_kernels_are_checked_once_and_used(small_model, executed, monkeypatch):
    assert uses_triton(small_model) and "_mlp_backward_kernel" in executed
    executed.clear()
    assert uses_triton(small_model) and not uses_triton(small_model, "xla") and not executed
    # Another version of a library is checked again.
    break_compilation(monkeypatch)
    monkeypatch.setattr(selection, "_get_package_versions", lambda: ["newer"])
    assert not uses_triton(small_model)


def test_a_mask_that_is_off_by_one_is_found(small_model, executed, monkeypatch, caplog):
    find_ranges = Stream.find_text_ranges

    def find_wider_ranges(stream):
        starts, ends = find_ranges(stream)
        return starts, (ends + 1).clip(max=len(ends))

    monkeypatch.setattr(Stream, "find_text_ranges", find_wider_ranges)
    assert not uses_triton(small_model) and "differ from XLA" in caplog.text
    assert uses_triton(small_model, "triton")


def test_a_wrong_gradient_is_found_and_named(small_model, executed, monkeypatch):
    def double_bias_gradient(*arguments):
        states, up_kernel, up_bias, *others = mlp._run_backward(*arguments)
        return states, up_kernel, 2 * up_bias, *others

    monkeypatch.setattr(mlp.apply_mlp, "bwd", double_bias_gradient)
    finding = get_finding(model=small_model)
    assert finding["status"] == "problem" and "gradient of layers.mlp_in.bias" in finding["detail"]


def test_a_compile_failure_is_cached_until_doctor_finds_it_repaired(small_model, executed, caplog):
    with pytest.MonkeyPatch.context() as temporary:
        break_compilation(temporary)
        assert not uses_triton(small_model) and "out of shared memory" in caplog.text
        assert "out of shared memory" in get_finding(model=small_model)["detail"]
    assert not uses_triton(small_model) and not executed
    assert get_finding(model=small_model)["status"] == "ok" and uses_triton(small_model)


def test_a_device_fault_ends_the_command_once(small_model, executed):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

    with pytest.MonkeyPatch.context() as temporary:
        temporary.setattr(selection, "_compare_with_xla", fail)
        temporary.setattr(jax, "device_put", fail)
        with pytest.raises(CriticrError, match=r"ILLEGAL_ADDRESS.*Repeat the command"):
            uses_triton(small_model)
    assert not uses_triton(small_model) and not executed


@pytest.mark.parametrize("size", [{"head_width": 512}, {"head_width": 13}, {"mlp_width": 100}])
def test_an_unsupported_size_never_reaches_a_kernel(executed, size):
    config = dataclasses.replace(BERT_BASE, **size)
    assert (
        not selection.select_compute(ComputeSettings(kernels="auto"), config).triton
        and not executed
    )
    with pytest.raises(CriticrError, match=f"not.* {next(iter(size.values()))}"):
        selection.select_compute(ComputeSettings(kernels="triton"), config)


@pytest.mark.parametrize(
    "error",
    [RuntimeError("RESOURCE_EXHAUSTED"), RuntimeError("CUDA_ERROR_OUT_OF_MEMORY"), MemoryError()],
)
def test_a_lack_of_memory_is_not_cached(small_model, executed, monkeypatch, tmp_path, error):
    def exhaust_memory(*_):
        raise error

    monkeypatch.setattr(selection, "_compare_with_xla", exhaust_memory)
    assert not uses_triton(small_model) and not list(tmp_path.iterdir())


def test_triton_is_refused_where_it_cannot_run(small_model, corpus, index, tmp_path):
    pairs = tiny.write_lines(tmp_path / "pairs.jsonl", tiny.pair_rows(4))
    for command, settings in [
        (criticr_jax.encode, {"model": small_model, "corpus": corpus, "out": tmp_path / "v.npy"}),
        (criticr_jax.train, {"model": small_model, "pairs": pairs, "out": tmp_path / "run"}),
        (criticr_jax.search, {"index": index, "query": "w1"}),
    ]:
        with pytest.raises(CriticrError, match=r"--kernels triton.*NVIDIA GPU"):
            command(**settings, kernels="triton")
    assert not uses_triton(small_model)
    assert [get_finding(kernels=name)["status"] for name in ("auto", "triton")] == [
        "off",
        "problem",
    ]


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(selection, "has_native_bfloat16", lambda: True)
    assert selection.find_unmet_requirement(Compute("gpu", bfloat16=True)) is None
    assert "bfloat16" in selection.find_unmet_requirement(Compute("gpu", bfloat16=False))
    monkeypatch.setattr(selection, "_TRITON_PACKAGES", ["absent-package"])
    requirement = selection.find_unmet_requirement(Compute("gpu", bfloat16=True))
    assert "absent-package" in requirement and "cuda extra" in requirement


@pytest.mark.parametrize("other_host_uses_triton", [False, True])
def test_hosts_use_the_kernels_only_if_all_can(other_host_uses_triton):
    encoder = types.SimpleNamespace(compute=Compute("gpu", bfloat16=True, triton=True))
    hosts = types.SimpleNamespace(gather=lambda own: [own, other_host_uses_triton])
    selection.agree_on_kernels(encoder, hosts)
    assert encoder.compute == Compute("gpu", bfloat16=True, triton=other_host_uses_triton)
