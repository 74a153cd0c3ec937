"""Bias, dropout, residual addition and LayerNorm or RMSNorm, in one pass each way."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from criticr_jax.models.kernels.dropout import compute_dropout_factors
from criticr_jax.models.kernels.launch import declare_like, launch_kernel
from criticr_jax.models.stacking import keep

# For rows of 1,024 features.
FORWARD_BLOCKS = {"BLOCK_ROWS": 2, "num_warps": 4}
BACKWARD_BLOCKS = {"BLOCK_ROWS": 2, "num_warps": 4, "STAGES": 3, "program_count": 396}


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormConfig:
    """The constants of one norm."""

    epsilon: float
    dropout_rate: float = 0.0
    returns_sum: bool = False
    """Whether the norm's input is a result too, as the next residual of a pre-norm layer."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def add_and_normalize(
    config: NormConfig,
    update: jax.Array,  # [tokens, width]
    bias: jax.Array | None,  # float32 [width]
    dropout_keys: jax.Array | None,  # uint32 [tokens]
    residual: jax.Array | None,  # [tokens, width]
    scale: jax.Array,  # float32 [width]
    shift: jax.Array | None,  # float32 [width]; None for RMSNorm
) -> tuple[jax.Array | None, jax.Array]:
    """Returns `residual + dropout(update + bias)`, if `config.returns_sum`, and its norm."""
    operands = update, bias, dropout_keys, residual, scale, shift
    return _run_forward(config, *operands, saves_sum=config.returns_sum)[0]


def _run_forward(
    config: NormConfig,
    update: jax.Array,
    bias: jax.Array | None,
    dropout_keys: jax.Array | None,
    residual: jax.Array | None,
    scale: jax.Array,
    shift: jax.Array | None,
    saves_sum: bool = True,
) -> tuple[tuple[jax.Array | None, jax.Array], tuple[Any, ...]]:
    token_count, width = update.shape
    blocks = _scale_blocks(FORWARD_BLOCKS, width)
    is_norm_only = bias is None and dropout_keys is None and residual is None
    results = launch_kernel(
        _norm_forward_kernel,
        (triton.cdiv(token_count, blocks["BLOCK_ROWS"]),),
        update=update,
        bias=bias,
        dropout_keys=dropout_keys,
        residual=residual,
        scale=scale,
        shift=shift,
        output=declare_like(update),
        sums=declare_like(update) if saves_sum and not is_norm_only else None,
        token_count=token_count,
        **_get_constants(config, width),
        **blocks,
    )
    sums = keep(results["sums"]) if "sums" in results else update
    # The backward pass needs to know which operands exist, but not the residual's values.
    saved = sums, bias, dropout_keys, None if residual is None else (), scale, shift
    return (sums if config.returns_sum else None, results["output"]), saved


def _run_backward(
    config: NormConfig, saved: tuple[Any, ...], gradients: tuple[jax.Array | None, jax.Array]
) -> tuple[jax.Array | None, ...]:
    sums, bias, dropout_keys, residual, scale, shift = saved
    token_count, width = sums.shape
    blocks = _scale_blocks(BACKWARD_BLOCKS, width)
    # Each program sums the parameters' gradients over many rows, so few partial sums remain.
    program_count = min(blocks.pop("program_count"), triton.cdiv(token_count, blocks["BLOCK_ROWS"]))
    results = launch_kernel(
        _norm_backward_kernel,
        (program_count,),
        sums=sums,
        dropout_keys=dropout_keys,
        scale=scale,
        passed_grad=gradients[0],
        output_grad=gradients[1],
        sum_grad=declare_like(sums),
        update_grad=None if dropout_keys is None else declare_like(sums),
        parameter_grads=jax.ShapeDtypeStruct((program_count, 3, width), jnp.float32),
        token_count=token_count,
        CENTERS=shift is not None,
        **_get_constants(config, width),
        **blocks,
    )
    bias_grad, scale_grad, shift_grad = results["parameter_grads"].sum(0)
    return (
        results.get("update_grad", results["sum_grad"]),
        None if bias is None else bias_grad,
        None,
        None if residual is None else results["sum_grad"],
        scale_grad,
        None if shift is None else shift_grad,
    )


add_and_normalize.defvjp(_run_forward, _run_backward)


def _scale_blocks(blocks: dict[str, int], width: int) -> dict[str, int]:
    """Keeps each thread's share of elements, with fewer rows and then more warps."""
    element_count, block_width = blocks["BLOCK_ROWS"] * 1024, triton.next_power_of_2(width)
    return blocks | {
        "BLOCK_ROWS": max(1, element_count // block_width),
        "num_warps": min(16, blocks["num_warps"] * max(1, block_width // element_count)),
    }


def _get_constants(config: NormConfig, width: int) -> dict[str, float]:
    return {
        "WIDTH": width,
        "BLOCK_WIDTH": triton.next_power_of_2(width),
        "EPSILON": config.epsilon,
        "DROPOUT_RATE": config.dropout_rate,
    }


@triton.jit
def _standardize(
    values: tl.tensor,
    mask: tl.tensor,
    CENTERS: tl.constexpr,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the standardized rows, and the factor that scaled each."""
    if CENTERS:
        values = tl.where(mask, values - tl.sum(values, 1)[:, None] * (1 / WIDTH), 0.0)
    factor = tl.rsqrt(tl.sum(values * values, 1) * (1 / WIDTH) + EPSILON)[:, None]
    return values * factor, factor


@triton.jit
def _norm_forward_kernel(
    update: tl.tensor,
    bias: tl.tensor | None,
    dropout_keys: tl.tensor | None,
    residual: tl.tensor | None,
    scale: tl.tensor,
    shift: tl.tensor | None,
    output: tl.tensor,
    sums: tl.tensor | None,
    token_count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    DROPOUT_RATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.arange(0, BLOCK_WIDTH)
    is_row, is_column = rows < token_count, columns < WIDTH
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    mask = is_row[:, None] & is_column[None, :]
    values = tl.load(update + offsets, mask, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, is_column, 0.0)[None, :]
    if dropout_keys is not None:
        row_keys = tl.load(dropout_keys + rows, is_row, 0)
        values *= compute_dropout_factors(row_keys, columns, DROPOUT_RATE)
    if residual is not None:
        values += tl.load(residual + offsets, mask, 0.0).to(tl.float32)
    # Rounded first, so that the backward pass standardizes the same values.
    values = values.to(output.dtype.element_ty)
    if sums is not None:
        tl.store(sums + offsets, values, mask)
    result, _ = _standardize(values.to(tl.float32), mask, shift is not None, WIDTH, EPSILON)
    result *= tl.load(scale + columns, is_column, 0.0)[None, :]
    if shift is not None:
        result += tl.load(shift + columns, is_column, 0.0)[None, :]
    tl.store(output + offsets, result.to(output.dtype.element_ty), mask)


@triton.jit
def _norm_backward_kernel(
    sums: tl.tensor,
    dropout_keys: tl.tensor | None,
    scale: tl.tensor,
    passed_grad: tl.tensor | None,
    output_grad: tl.tensor,
    sum_grad: tl.tensor,
    update_grad: tl.tensor | None,
    parameter_grads: tl.tensor,
    token_count: tl.tensor,
    CENTERS: tl.constexpr,
    STAGES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    DROPOUT_RATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK_WIDTH)
    is_column = columns < WIDTH
    scales = tl.load(scale + columns, is_column, 0.0)[None, :]
    bias_grad = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    scale_grad = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    shift_grad = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    first_row, step = tl.program_id(0) * BLOCK_ROWS, tl.num_programs(0) * BLOCK_ROWS
    for offset in tl.range(first_row, token_count, step, num_stages=STAGES):
        rows = offset + tl.arange(0, BLOCK_ROWS)
        offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
        mask = (rows < token_count)[:, None] & is_column[None, :]
        values = tl.load(sums + offsets, mask, 0.0).to(tl.float32)
        upstream = tl.load(output_grad + offsets, mask, 0.0).to(tl.float32)
        standard, factor = _standardize(values, mask, CENTERS, WIDTH, EPSILON)
        scaled = upstream * scales
        gradient = scaled - standard * (tl.sum(scaled * standard, 1)[:, None] * (1 / WIDTH))
        if CENTERS:
            gradient -= tl.sum(scaled, 1)[:, None] * (1 / WIDTH)
        gradient *= factor
        if passed_grad is not None:
            gradient += tl.load(passed_grad + offsets, mask, 0.0).to(tl.float32)
        tl.store(sum_grad + offsets, gradient.to(sum_grad.dtype.element_ty), mask)
        if dropout_keys is not None:
            row_keys = tl.load(dropout_keys + rows, rows < token_count, 0)
            gradient *= compute_dropout_factors(row_keys, columns, DROPOUT_RATE)
            tl.store(update_grad + offsets, gradient.to(sum_grad.dtype.element_ty), mask)
        bias_grad += gradient
        scale_grad += upstream * standard
        shift_grad += upstream
    pointers = parameter_grads + tl.program_id(0) * (3 * WIDTH) + columns
    tl.store(pointers, tl.sum(bias_grad, 0), is_column)
    tl.store(pointers + WIDTH, tl.sum(scale_grad, 0), is_column)
    tl.store(pointers + 2 * WIDTH, tl.sum(shift_grad, 0), is_column)
