"""Keeps compiled kernels on disk, which jax-triton does not.

Triton compiles while JAX lowers a program, before JAX looks in its own cache. Without this, every
process would spend about a second on each kernel.
"""

import contextlib
import dataclasses
from typing import Any

import jax_triton
import triton
from jax_triton import triton_lib

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.folders import read_json, write_json
from criticr_jax.models.runtime import get_cache_directory

_compile_to_ptx = triton_lib.compile_ttir_to_ptx_inplace


def enable_ptx_cache() -> None:
    """Routes jax-triton's compilations through the cache."""
    triton_lib.compile_ttir_to_ptx_inplace = _compile_with_cache


def _compile_with_cache(module: Any, backend: Any, options: Any, compute_capability: int) -> Any:
    versions = triton.__version__, jax_triton.__version__
    key = fingerprint_values([*versions, str(module), options.hash(), compute_capability])
    path = get_cache_directory() / "kernels" / f"ptx-{key}.json"
    with contextlib.suppress(CriticrError, TypeError):
        return triton_lib.CompilationResult(**read_json(path))
    result = _compile_to_ptx(module, backend, options, compute_capability)
    with contextlib.suppress(OSError):
        write_json(path, dataclasses.asdict(result) | {"ttgir": "", "llir": ""})
    return result
