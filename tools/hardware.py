"""What the device can do, and what share of that a benchmark's useful arithmetic takes."""

import dataclasses
import timeit
from collections.abc import Sequence

import psutil

_SAMPLED_TEXTS = 10_000


@dataclasses.dataclass(frozen=True)
class Device:
    """The device that both sides run on."""

    name: str
    is_accelerator: bool
    has_bfloat16: bool
    peak: float
    """Operations a second in one large matrix product, in the precision that we default to."""

    def add_shares(self, result: dict, operations_per_item: float) -> dict:
        """Returns `result` with each side's share of the peak rate."""
        for side, details in (("ours", "our_details"), ("peer", "peer_details")):
            share = {"share_of_peak": result[side] * operations_per_item / self.peak}
            result = result | {details: result[details] | share}
        return result | {"peak_gflops": self.peak / 1e9}


def describe_device() -> Device:
    """Measures the peak rate of JAX's default device."""
    import jax
    import jax.numpy as jnp

    from criticr_jax.models.runtime import compile_function, has_native_bfloat16

    device, bfloat16 = jax.local_devices()[0], has_native_bfloat16()
    is_accelerator = device.platform != "cpu"
    size = 8192 if is_accelerator else 2048
    matrix = jax.random.normal(
        jax.random.key(0), (size, size), "bfloat16" if bfloat16 else "float32"
    )
    result = matrix.dtype if is_accelerator else jnp.float32
    # Unlike jax.jit, this skips the tuning of Triton's matrix kernels.
    product = compile_function(lambda side: jnp.dot(side, side, preferred_element_type=result))
    seconds = min(timeit.repeat(lambda: product(matrix).block_until_ready(), number=1, repeat=15))
    name = device.device_kind if is_accelerator else f"cpu, {psutil.cpu_count()} cores"
    return Device(name, is_accelerator, bfloat16, 2 * size**3 / seconds)


def operations_per_text(model: str, texts: Sequence[str]) -> float:
    """In the products of one forward pass, with no padding."""
    from criticr_jax.models.description import describe
    from criticr_jax.models.encoder_config import weight_shapes
    from criticr_jax.models.hub import find_model
    from criticr_jax.models.settings import ModelSettings
    from criticr_jax.models.tokens import Tokenizer

    described = describe(find_model(model), ModelSettings(model=model))
    encoder, texts = described.encoder, texts[:_SAMPLED_TEXTS]
    tokenizer = Tokenizer(described.transformer, described.max_length)
    lengths = tokenizer.texts(texts, [""] * len(texts)).lengths.astype(float)
    kernels = (shape for name, shape in weight_shapes(encoder).items() if name.endswith("kernel"))
    dense = sum(2 * layers * inputs * outputs for layers, inputs, outputs in kernels)
    attention = 4 * encoder.layers * encoder.heads * encoder.head_width
    return float((dense * lengths + attention * lengths**2).mean())
