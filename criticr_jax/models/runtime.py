"""How this process uses JAX: its devices, its precision and its compile cache."""

import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from criticr_jax.data.cluster import use_cpu
from criticr_jax.models.settings import Precision

_LEAST_SECONDS_CACHED = "jax_persistent_cache_min_compile_time_secs"


@dataclasses.dataclass(frozen=True)
class Compute:
    """Selects the kernels. Weights stay float32 either way."""

    platform: str
    bfloat16: bool
    triton: bool = False
    """Whether the fused Triton kernels replace XLA's operations."""

    @property
    def dtype(self) -> Any:
        """Of activations. A CPU has bfloat16 for products alone, and would widen the rest."""
        return jnp.bfloat16 if self.bfloat16 and self.platform != "cpu" else jnp.float32


def choose_compute(precision: Precision) -> Compute:
    native = has_native_bfloat16()
    return Compute(
        jax.default_backend(), native if precision == "auto" else precision == "bfloat16"
    )


def has_native_bfloat16() -> bool:
    device = jax.local_devices()[0]
    if device.platform == "gpu":
        return float(device.compute_capability) >= 8
    if device.platform == "cpu":
        cpu_info = Path("/proc/cpuinfo")
        return cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
    return True


def leave_room_for_llm(*, on_cpu: bool, memory_fraction: float | None) -> None:
    """Keeps JAX from taking most of a GPU. Call before JAX starts; the user's settings win."""
    if on_cpu:
        use_cpu()
    if {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
        return
    if memory_fraction is None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    else:
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(memory_fraction)


def compile_function(
    function: Callable[..., Any], *, autotune: bool = True, **jit_options: Any
) -> Any:
    """`jax.jit`, with programs kept on disk for the next process.

    A program that runs once compiles sooner on a GPU without `autotune`.
    """
    _choose_cache()
    options: dict[str, bool | int] = {}
    if jax.default_backend() == "gpu" and not autotune:
        options["xla_gpu_autotune_level"] = 0
    # Tuning Triton's matrix kernels takes minutes, and they lose to cuBLAS here.
    if jax.default_backend() == "gpu" and "triton_gemm" not in os.environ.get("XLA_FLAGS", ""):
        options["xla_gpu_enable_triton_gemm"] = False
    # Only process 0 writes the cache. When it skips a compile, the others would wait for ever for
    # its share of the tuning.
    if jax.default_backend() == "gpu" and jax.process_count() > 1:
        options["xla_gpu_shard_autotuning"] = False
    return jax.jit(function, compiler_options=options, **jit_options)


def get_cache_directory() -> Path:
    """Returns the directory for what can be computed again, such as compiled programs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "criticr_jax"


@contextlib.contextmanager
def compiling_for(devices: int) -> Iterator[None]:
    """Keeps a program for several CPU devices out of the cache.

    Read back, such a program no longer starts its collectives in one order, and can deadlock.
    """
    _choose_cache()
    before = jax.config.values[_LEAST_SECONDS_CACHED]
    if devices > 1 and jax.default_backend() == "cpu":
        jax.config.update(_LEAST_SECONDS_CACHED, math.inf)
    try:
        yield
    finally:
        jax.config.update(_LEAST_SECONDS_CACHED, before)


def _choose_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        # JAX compresses entries with zstd from Python 3.14 and with zlib before, and JAX 0.11
        # gives both the same key.
        directory = get_cache_directory() / f"xla-{sys.implementation.cache_tag}"
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update(_LEAST_SECONDS_CACHED, 0)
