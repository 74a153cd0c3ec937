"""Chooses between the Triton kernels and XLA. Importing this does not import Triton.

A kernel can compile and still be wrong on a device, driver or compiler that it has not run on. So
`auto` first compares two layers of the model with the XLA path, and caches the outcome.
"""

import contextlib
import dataclasses
import importlib.metadata
import logging
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_file, fingerprint_values
from criticr_jax.data.folders import read_json, write_json
from criticr_jax.data.hosts import Hosts
from criticr_jax.models.encoder import Encoder
from criticr_jax.models.encoder_config import EncoderConfig, weight_shapes
from criticr_jax.models.heads import EmbeddingModel
from criticr_jax.models.packing import Stream, StreamShape, pack
from criticr_jax.models.runtime import (
    Compute,
    choose_compute,
    compile_function,
    get_cache_directory,
    has_native_bfloat16,
)
from criticr_jax.models.settings import ComputeSettings
from criticr_jax.models.tokens import Tokens

logger = logging.getLogger(__name__)

# bfloat16's rounding gives about 0.01. One wrong mask or index gives several times this limit.
_MAX_RELATIVE_ERROR = 0.04
# Texts end on, before and after the boundaries of blocks, and the last block is partial.
# There are enough tokens for the loops over blocks of rows to repeat.
_CHECKED_LENGTHS, _CHECKED_PADDING = (*[128] * 8, 70, 33, 9, 1), 21
_CHECKED_VOCABULARY, _MAX_HEAD_DIM = 64, 256
# Another program may hold the device's memory, so these errors say nothing about the kernels.
_TRANSIENT_ERROR = re.compile("RESOURCE_EXHAUSTED|OUT_OF_MEMORY|cublas", re.IGNORECASE)
_TRITON_PACKAGES = "triton", "jax-triton"


def select_compute(settings: ComputeSettings, config: EncoderConfig) -> Compute:
    """Returns the precision and the kernels with which this device runs the encoder `config`.

    Raises:
        CriticrError: `settings.kernels` is triton, and the kernels cannot run here.
    """
    compute = choose_compute(settings.precision)
    if settings.kernels == "xla":
        return compute
    if requirement := find_unmet_requirement(compute) or find_unsupported_size(config):
        if settings.kernels == "triton":
            raise CriticrError(f"--kernels triton cannot be used. {requirement} Or use auto.")
        return compute
    if settings.kernels == "auto" and (failure := check_kernels(config, compute)):
        logger.warning("XLA runs the model. %s `criticr doctor` checks again.", failure)
        return compute
    return dataclasses.replace(compute, triton=True)


def agree_on_kernels(encoder: Encoder, hosts: Hosts) -> None:
    """Makes `encoder` use XLA if any host does, since all hosts must run one program."""
    uses_triton = hosts.gather(encoder.compute.triton)
    if any(uses_triton) and not all(uses_triton):
        logger.warning(
            "XLA runs the model on all hosts, since process %d cannot use the Triton kernels.",
            uses_triton.index(False),
        )
        encoder.compute = dataclasses.replace(encoder.compute, triton=False)


def find_unmet_requirement(compute: Compute) -> str | None:
    """Says what the Triton kernels lack in this process, if anything."""
    if not (compute.platform == "gpu" and compute.bfloat16 and has_native_bfloat16()):
        return "The kernels need bfloat16 precision on an NVIDIA GPU, Ampere or later."
    try:
        _get_package_versions()
    except importlib.metadata.PackageNotFoundError as error:
        return f"The kernels need {error.name}. Install the cuda extra."
    return None


def find_unsupported_size(config: EncoderConfig) -> str | None:
    """Says which size of the encoder the kernels do not support, if any."""
    if config.head_width % 2 or config.head_width > _MAX_HEAD_DIM:
        return f"The kernels need an even head size up to {_MAX_HEAD_DIM}, not {config.head_width}."
    # TMA reads rows from offsets that are multiples of 16 bytes.
    if config.width % 8 or config.mlp_width % 8:
        sizes = f"{config.width} and {config.mlp_width}"
        return f"The kernels need hidden and MLP sizes that are multiples of 8, not {sizes}."
    return None


def clear_kernel_cache() -> None:
    """Deletes every cached outcome and compiled kernel."""
    shutil.rmtree(get_cache_directory() / "kernels", ignore_errors=True)


def check_kernels(config: EncoderConfig, compute: Compute) -> str | None:
    """Says why the kernels fail their check for the encoder `config`, or None if they pass.

    The outcome is cached by device, library versions, source code and layer shape.

    Raises:
        CriticrError: the failure left the device unusable in this process.
    """
    # With two layers, the kernels read slices of stacked weights, as they do in the whole model.
    small = dataclasses.replace(
        config, layers=2, vocabulary=_CHECKED_VOCABULARY, positions=max(_CHECKED_LENGTHS)
    )
    device = jax.local_devices()[0]
    sources = sorted(Path(__file__).parent.glob("*.py"))
    key = fingerprint_values(
        [
            [device.device_kind, device.client.platform_version, _get_package_versions()],
            list(map(fingerprint_file, sources)),
            dataclasses.asdict(small),
        ]
    )
    path = get_cache_directory() / "kernels" / f"check-{key}.json"
    with contextlib.suppress(CriticrError):
        return read_json(path)["failure"]
    logger.info("Checking the Triton kernels against XLA, once for this device and model shape.")
    try:
        failure = _compare_with_xla(small, dataclasses.replace(compute, triton=True))
    except Exception as error:  # Triton, its imports and XLA raise errors with no common base
        failure = f"The kernels failed to compile or run ({type(error).__name__}: {error!s:.500})."
        if isinstance(error, MemoryError | OSError) or _TRANSIENT_ERROR.search(str(error)):
            return failure
    with contextlib.suppress(OSError):
        write_json(path, {"failure": failure})
    try:
        # A fault in a kernel, such as an illegal address, ends the CUDA context.
        jax.device_get(jax.device_put(np.zeros(1), device) + 1)
    except jax.errors.JaxRuntimeError:
        raise CriticrError(f"{failure} Repeat the command, which will then use XLA.") from None
    return failure


def _get_package_versions() -> list[str]:
    return list(map(importlib.metadata.version, ("jax", "jaxlib", *_TRITON_PACKAGES)))


def _compare_with_xla(config: EncoderConfig, compute: Compute) -> str | None:
    """Compares vectors, with and without dropout, and every gradient with those of float32 XLA."""
    random = np.random.default_rng(0)
    weights = {
        name: _draw_weight(random, name, shape) for name, shape in weight_shapes(config).items()
    }
    lengths = np.array(_CHECKED_LENGTHS, np.int32)
    token_ids = random.integers(config.vocabulary, size=lengths.sum())
    tokens = Tokens(token_ids, lengths, np.cumsum(lengths) - lengths, np.zeros_like(lengths))
    shape = StreamShape.from_bands(
        len(token_ids) + _CHECKED_PADDING, ((len(lengths) + 1, int(lengths[0])),)
    )
    stream = pack(tokens, np.arange(len(lengths)), shape)
    cotangent = random.standard_normal((shape.rows, config.width), np.float32)

    def measure_errors(weights: dict, stream: Stream, cotangent: jax.Array) -> dict:
        def run_encoder(compute: Compute) -> dict[str, jax.Array]:
            def embed(weights: dict, seed: jax.Array | None) -> jax.Array:
                encoder = Encoder(config, weights, compute)
                return EmbeddingModel(encoder, "mean_sqrt_len_tokens", [], False)(stream, seed)

            vectors, pull_back = jax.vjp(lambda weights: embed(weights, jnp.uint32(1)), weights)
            gradients = {f"gradient of {n}": part for n, part in pull_back(cotangent)[0].items()}
            return {"vectors": embed(weights, None), "vectors with dropout": vectors} | gradients

        return jax.tree.map(
            lambda actual, expected: jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected),
            run_encoder(compute),
            run_encoder(Compute(compute.platform, bfloat16=False)),
        )

    errors = jax.device_get(
        compile_function(measure_errors, autotune=False)(weights, stream, cotangent)
    )
    logger.debug("Relative errors of the Triton kernels: %s", errors)
    for name, error in errors.items():
        if not error <= _MAX_RELATIVE_ERROR:
            return f"The kernels differ from XLA in the {name}, by a relative error of {error:.3f}."
    return None


def _draw_weight(random: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Returns weights at which every term of a layer affects its output."""
    values = random.standard_normal(shape, np.float32)
    if name.endswith("kernel"):
        return values * shape[-2] ** -0.5
    return 0.5 * values + name.endswith("scale")
