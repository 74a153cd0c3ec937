"""Self-attention within each text of a packed stream, by the kernel that suits the device."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from criticr_jax.models.packing import Stream, to_bands, to_stream
from criticr_jax.models.plain_attention import plain_attention
from criticr_jax.models.runtime import Compute, has_native_bfloat16
from criticr_jax.models.stacking import keep


def attend(
    inputs: Sequence[jax.Array],  # queries, keys and values, each [tokens, its heads * head_width]
    stream: Stream,
    head_width: int,
    compute: Compute,
    *,
    causal: bool,
) -> jax.Array:  # [tokens, heads * head_width], marked to be kept for the backward pass
    if compute.platform == "tpu":
        # Pallas is slow to import, and other devices never need it.
        from criticr_jax.models.splash import splash_attention

        return splash_attention(inputs, stream, head_width, causal=causal)
    kernel = _cudnn_attention if uses_cudnn(compute, head_width) else plain_attention
    outputs = []
    for band, *parts in zip(stream.bands, *(to_bands(x, stream) for x in inputs), strict=True):
        split_heads = (part.reshape(*band.places.shape, -1, head_width) for part in parts)
        # An unused row attends to one empty cell, since a softmax over nothing is NaN.
        output = kernel(*split_heads, lengths=jnp.maximum(band.lengths, 1), causal=causal)
        outputs.append(output.reshape(*band.places.shape, -1))
    return keep(to_stream(outputs, stream))


def uses_cudnn(compute: Compute, head_width: int) -> bool:
    supported = head_width % 8 == 0 and head_width <= 128
    return compute.platform == "gpu" and compute.bfloat16 and supported and has_native_bfloat16()


def _cudnn_attention(
    *inputs: jax.Array,  # each [rows, width, its heads, head_width]
    lengths: jax.Array,  # int32 [rows]
    causal: bool,
) -> jax.Array:
    return jax.nn.dot_product_attention(
        *inputs,
        is_causal=causal,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        implementation="cudnn",
    )
