"""`doctor`: what this machine and these settings would run on, and what stands in the way."""

import importlib.util
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from criticr_jax.agent.settings import AgentSettings
from criticr_jax.configs import DoctorConfig
from criticr_jax.data.cluster import keep_off_pod
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import installed_versions

if TYPE_CHECKING:
    from criticr_jax.models.description import Description


class Finding(NamedTuple):
    check: str
    status: str
    """ok; off, for what is optional and not in use; or problem."""
    detail: str


def diagnose(config: DoctorConfig) -> dict[str, Any]:
    checks: dict[str, Callable[[DoctorConfig], Iterator[Finding]]] = {
        "devices": _devices,
        "Triton kernels": _check_kernels,
        "packages": _packages,
        "model": _model,
        "index": _index,
        "LLMs": _llms,
    }
    findings = []
    for name, check in checks.items():
        try:
            for finding in check(config):
                findings.append(finding)
        except (CriticrError, OSError) as error:
            findings.append(Finding(name, "problem", str(error)))
    return {
        "versions": {"python": platform.python_version(), **installed_versions()},
        "checks": [
            {"check": finding.check, "status": finding.status, "detail": finding.detail}
            for finding in findings
        ],
        "problems": sum(finding.status == "problem" for finding in findings),
    }


def _either(check: str, holds: object, detail: str, remedy: str) -> Finding:
    return Finding(check, "ok", detail) if holds else Finding(check, "off", remedy)


def _devices(_: DoctorConfig) -> Iterator[Finding]:
    # A server may hold most of a card, and a pod's devices would wait for the other hosts.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    keep_off_pod()
    import jax

    from criticr_jax.models import runtime
    from criticr_jax.models.attention import uses_cudnn
    from criticr_jax.models.machine import GIB, find_machine

    try:
        machine, kind = find_machine(), jax.local_devices()[0].device_kind
        runtime.compile_function(lambda x: x @ x)(jax.numpy.ones((8, 8))).block_until_ready()
    except (RuntimeError, AssertionError) as error:
        raise CriticrError(
            f"JAX cannot start ({error!s:.300}). Install the cuda or tpu extra, update the driver, "
            "or set JAX_PLATFORMS=cpu."
        ) from None
    free = f"{machine.device_memory / GIB:.1f} GiB free on each"
    yield Finding("devices", "ok", f"{machine.devices_per_host} of kind {kind}, {free}")
    chose_cpu = (
        os.environ.get("JAX_PLATFORMS") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    )
    if machine.platform == "cpu" and shutil.which("nvidia-smi") and not chose_cpu:
        remedy = "An NVIDIA driver is here, but JAX sees no GPU. Install the cuda extra."
        yield Finding("GPU", "problem", remedy)
    compute = runtime.choose_compute("auto")
    needs = "It needs an Ampere or later GPU, a TPU, or a CPU with AVX-512 BF16."
    yield _either("bfloat16", compute.bfloat16, "native", needs)
    kernel = "splash" if compute.platform == "tpu" else "cuDNN" * uses_cudnn(compute, 64)
    yield _either("fused attention", kernel, kernel, "It needs an Ampere or later GPU, or a TPU.")
    yield _compile_cache(jax.config.values["jax_compilation_cache_dir"])


def _compile_cache(folder: str) -> Finding:
    try:
        if "://" not in folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        remedy = f"{error}. Set JAX_COMPILATION_CACHE_DIR to a folder that you can write."
        return Finding("compile cache", "problem", remedy)
    return Finding("compile cache", "ok", folder)


def _check_kernels(config: DoctorConfig) -> Iterator[Finding]:
    """Repeats the check, so that a repaired install replaces every cached failure."""
    from criticr_jax.models.encoder_config import BERT_BASE
    from criticr_jax.models.kernels import selection
    from criticr_jax.models.runtime import choose_compute

    name, compute = "Triton kernels", choose_compute(config.precision)
    unused_status = "problem" if config.kernels == "triton" else "off"
    if requirement := selection.find_unmet_requirement(compute):
        yield Finding(name, unused_status, requirement)
    elif config.kernels == "xla":
        yield Finding(name, "off", "--kernels is xla.")
    else:
        encoder = _describe_model(config).encoder if config.model else BERT_BASE
        selection.clear_kernel_cache()
        if unsupported := selection.find_unsupported_size(encoder):
            yield Finding(name, unused_status, unsupported)
        elif failure := selection.check_kernels(encoder, compute):
            yield Finding(name, "problem", f"{failure} By default XLA runs the model instead.")
        else:
            yield Finding(name, "ok", f"equal to XLA for {config.model or 'BERT-base'}")


def _packages(_: DoctorConfig) -> Iterator[Finding]:
    remedies = {
        "scann": "Search is exact. Installing criticr_jax on Linux includes ScaNN.",
        "vllm": "An LLM needs a server's URL. For the offline engine, install the vllm extra.",
        "gcsfs": "For gs:// locations, install the gcs extra.",
    }
    for name, remedy in remedies.items():
        yield _either(name, importlib.util.find_spec(name), "installed", remedy)


def _describe_model(config: DoctorConfig) -> "Description":
    from criticr_jax.models.description import describe
    from criticr_jax.models.hub import find_model
    from criticr_jax.models.settings import ModelSettings

    return describe(find_model(config.model, weights=False), ModelSettings.taken_from(config))


def _model(config: DoctorConfig) -> Iterator[Finding]:
    if config.model:
        found = _describe_model(config)
        detail = (
            f"{found.dimensions} dimensions, {found.pooling} pooling, {found.max_length} tokens"
        )
        yield Finding("model", "ok", detail)


def _index(config: DoctorConfig) -> Iterator[Finding]:
    if config.index is not None:
        from criticr_jax.retrieval.opening import open_retriever
        from criticr_jax.retrieval.settings import OpenIndexSettings

        settings = OpenIndexSettings.taken_from(config, model=config.model or None)
        with open_retriever(config.index, settings, seconds=20, retries=0) as retriever:
            retriever.search(["a test"], 1)
        yield Finding("index", "ok", f"{config.index} answers")


def _llms(config: DoctorConfig) -> Iterator[Finding]:
    if config.reasoner:
        from criticr_jax.agent.greeting import each_server, greet
        from criticr_jax.driving import run_to_completion

        agent = AgentSettings.taken_from(config, patience_seconds=40, request_seconds=20, retries=0)
        for endpoint in each_server(agent):
            try:
                yield Finding(endpoint.role, "ok", run_to_completion(greet(endpoint, agent)))
            except CriticrError as error:
                yield Finding(endpoint.role, "problem", str(error))
    elif config.reasoner_url or config.critic_url:
        raise CriticrError("A server is checked for its model. Name that with --reasoner.")
