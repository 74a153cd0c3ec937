"""The dropout mask of `models.dropout`, inside a kernel."""

import triton
import triton.language as tl


@triton.jit
def compute_dropout_factors(
    row_keys: tl.tensor, columns: tl.tensor, RATE: tl.constexpr
) -> tl.tensor:
    """Returns float32 [rows, columns]: 0 where an element is dropped, else 1 / (1 - RATE)."""
    counters = (columns.to(tl.uint32) + 1) * tl.full([], 0x9E3779B9, tl.uint32)
    bits = row_keys[:, None] + counters[None, :]
    bits = (bits ^ (bits >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    bits = (bits ^ (bits >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    threshold = tl.full([], int(RATE * 4294967296), tl.uint32)
    return tl.where((bits ^ (bits >> 16)) >= threshold, 1 / (1 - RATE), 0.0)
