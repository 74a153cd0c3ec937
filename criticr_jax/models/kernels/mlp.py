"""The MLP, with its bias, activation, gate and dropout as the epilogue of a matrix product.

The forward pass stores the activation's derivatives in place of its input. The backward pass then
only multiplies by them, in the epilogue of its own first product.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
import triton
import triton.language as tl

from criticr_jax.models.kernels import launch
from criticr_jax.models.kernels.dropout import compute_dropout_factors
from criticr_jax.models.stacking import keep

# Two or three programs fit on a multiprocessor, so one's epilogue overlaps another's product.
_BLOCKS = {"BLOCK_ROWS": 128, "BLOCK_COLUMNS": 128, "BLOCK_DEPTH": 64, "num_stages": 3}
FORWARD_BLOCKS = _BLOCKS | {
    "BLOCK_DEPTH": 32,
    "num_stages": 4,
    "SUBTILES": 4,
    "num_warps": 4,
    "maxnreg": 168,
}
GATED_FORWARD_BLOCKS = _BLOCKS | {"BLOCK_COLUMNS": 64, "SUBTILES": 2, "num_warps": 4}
BACKWARD_BLOCKS = _BLOCKS | {"SUBTILES": 2, "num_warps": 4}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlpConfig:
    """The constants of one MLP."""

    activation: str
    gated: bool = False
    """Whether the first product gives values and, after them, their gates."""
    dropout_rate: float = 0.0


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def apply_mlp(
    config: MlpConfig,
    states: jax.Array,  # [tokens, width]
    up_kernel: jax.Array,  # [width, mlp_width], or twice as wide if gated
    up_bias: jax.Array | None,  # float32, as wide as up_kernel
    dropout_keys: jax.Array | None,  # uint32 [tokens]
    down_kernel: jax.Array,  # [mlp_width, width]
) -> jax.Array:  # [tokens, width]
    """Returns `dropout(activate(states @ up_kernel + up_bias)) @ down_kernel`."""
    operands = states, up_kernel, up_bias, dropout_keys, down_kernel
    return _run_forward(config, *operands, saves_derivatives=False)[0]


def _run_forward(
    config: MlpConfig,
    states: jax.Array,
    up_kernel: jax.Array,
    up_bias: jax.Array | None,
    dropout_keys: jax.Array | None,
    down_kernel: jax.Array,
    saves_derivatives: bool = True,
) -> tuple[jax.Array, tuple[Any, ...]]:
    token_count, mlp_width = len(states), len(down_kernel)
    blocks = GATED_FORWARD_BLOCKS if config.gated else FORWARD_BLOCKS
    rows, columns, depth = (blocks[f"BLOCK_{axis}"] for axis in ("ROWS", "COLUMNS", "DEPTH"))
    derivatives = jax.ShapeDtypeStruct((token_count, up_kernel.shape[1]), states.dtype)
    results = launch.launch_kernel(
        _mlp_forward_kernel,
        (triton.cdiv(token_count, rows) * triton.cdiv(mlp_width, columns),),
        states=_describe_tiles(states, rows, depth),
        weights=_describe_tiles(up_kernel, depth, columns),
        bias=up_bias,
        dropout_keys=dropout_keys,
        hidden=jax.ShapeDtypeStruct((token_count, mlp_width), states.dtype),
        derivatives=derivatives if saves_derivatives else None,
        token_count=token_count,
        WIDTH=states.shape[1],
        MLP_WIDTH=mlp_width,
        GATED=config.gated,
        ACTIVATION=config.activation,
        DROPOUT_RATE=config.dropout_rate,
        **blocks,
    )
    results = jax.tree.map(keep, results)
    return results["hidden"] @ down_kernel, (states, up_kernel, up_bias, down_kernel, results)


def _run_backward(
    config: MlpConfig, saved: tuple[Any, ...], output_grad: jax.Array
) -> tuple[jax.Array | None, ...]:
    states, up_kernel, up_bias, down_kernel, stored = saved
    token_count, mlp_width = stored["hidden"].shape
    blocks = BACKWARD_BLOCKS
    rows, columns, depth = (blocks[f"BLOCK_{axis}"] for axis in ("ROWS", "COLUMNS", "DEPTH"))
    block_count = triton.cdiv(token_count, rows)
    bias_grads = jax.ShapeDtypeStruct((block_count, up_kernel.shape[1]), jnp.float32)
    results = launch.launch_kernel(
        _mlp_backward_kernel,
        (block_count * triton.cdiv(mlp_width, columns),),
        output_grad=_describe_tiles(output_grad, rows, depth),
        weights=_describe_tiles(down_kernel, columns, depth),
        derivatives=stored["derivatives"],
        product_grad=launch.declare_like(stored["derivatives"]),
        bias_grads=None if up_bias is None else bias_grads,
        token_count=token_count,
        WIDTH=states.shape[1],
        MLP_WIDTH=mlp_width,
        GATED=config.gated,
        **blocks,
    )
    product_grad = results["product_grad"]
    return (
        product_grad @ up_kernel.T,
        states.T @ product_grad,
        None if up_bias is None else results["bias_grads"].sum(0),
        None,
        stored["hidden"].T @ output_grad,
    )


apply_mlp.defvjp(_run_forward, _run_backward)


def _describe_tiles(matrix: jax.Array, *block_shape: int) -> Any:
    """From Hopper on, the host makes the descriptor with which TMA loads the matrix's tiles."""
    if launch.get_compute_capability() < 9:
        return matrix
    return jax_triton.TensorDescriptor.from_array(matrix, block_shape)


@triton.jit
def _as_descriptor(
    matrix: tl.tensor,
    row_count: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Before Hopper, Triton compiles a descriptor's loads to ordinary masked ones."""
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix
    else:
        return tl.make_tensor_descriptor(
            matrix, [row_count, COLUMNS], [COLUMNS, 1], [BLOCK_ROWS, BLOCK_COLUMNS]
        )


@triton.jit
def _activate(inputs: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the activation and its derivative. Each activation is `inputs * gate`."""
    if ACTIVATION == "relu":
        gate = tl.where(inputs > 0, 1.0, 0.0)
        derivative = gate
    elif ACTIVATION == "gelu":
        # Abramowitz and Stegun 7.1.26 (error 1.5e-7) shares its exponential with the derivative.
        gaussian = tl.exp2(inputs * inputs * -0.7213475204444817)
        divisor = 1 + 0.2316418882663604 * tl.abs(inputs)
        t = tl.rsqrt(divisor * divisor)  # one instruction, where a division takes several
        series = -0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))
        tail = gaussian * t * (0.127414796 + t * series)
        gate = tl.where(inputs >= 0, 1 - tail, tail)
        derivative = gate + inputs * gaussian * 0.3989422804014327
    elif ACTIVATION == "silu":
        gate = tl.sigmoid(inputs)
        derivative = gate + inputs * gate * (1 - gate)
    else:
        tl.static_assert(ACTIVATION == "gelu_new" or ACTIVATION == "gelu_pytorch_tanh")
        # (1 + tanh(u)) / 2 = sigmoid(2 u)
        squares = inputs * inputs
        gate = tl.sigmoid(inputs * (1.5957691216057308 + 0.07135481627260025 * squares))
        slope = 1.5957691216057308 + 0.21406444881780076 * squares
        derivative = gate + inputs * gate * (1 - gate) * slope
    return inputs * gate, derivative


@triton.jit
def _locate_tile(
    token_count: tl.tensor,
    MLP_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns this program's row block and column block. Neighbours share their operands in L2."""
    row_blocks, column_blocks = tl.cdiv(token_count, BLOCK_ROWS), tl.cdiv(MLP_WIDTH, BLOCK_COLUMNS)
    tile = tl.program_id(0)
    return tl.swizzle2d(tile // column_blocks, tile % column_blocks, row_blocks, column_blocks, 8)


@triton.jit
def _split_columns(tile: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Cuts a tile into COUNT blocks of columns. An epilogue over one needs fewer registers."""
    if COUNT == 1:
        return (tile,)
    else:
        halves = tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2])
        first, second = tl.split(tl.permute(halves, [0, 2, 1]))
        return _split_columns(first, COUNT // 2) + _split_columns(second, COUNT // 2)


@triton.jit
def _mlp_forward_kernel(
    states: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor | None,
    dropout_keys: tl.tensor | None,
    hidden: tl.tensor,
    derivatives: tl.tensor | None,
    token_count: tl.tensor,
    WIDTH: tl.constexpr,
    MLP_WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DROPOUT_RATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    SUBTILES: tl.constexpr,
) -> None:
    PRODUCT_WIDTH: tl.constexpr = MLP_WIDTH * (2 if GATED else 1)
    # The activation's inputs are the last MLP_WIDTH columns.
    GATES: tl.constexpr = PRODUCT_WIDTH - MLP_WIDTH
    SUBTILE_COLUMNS: tl.constexpr = BLOCK_COLUMNS // SUBTILES
    left = _as_descriptor(states, token_count, WIDTH, BLOCK_ROWS, BLOCK_DEPTH)
    right = _as_descriptor(weights, WIDTH, PRODUCT_WIDTH, BLOCK_DEPTH, BLOCK_COLUMNS)
    row_block, column_block = _locate_tile(token_count, MLP_WIDTH, BLOCK_ROWS, BLOCK_COLUMNS)
    first_row, first_column = row_block * BLOCK_ROWS, column_block * BLOCK_COLUMNS
    gates = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    values = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for depth in range(0, WIDTH, BLOCK_DEPTH):
        inputs = left.load([first_row, depth])
        gates = tl.dot(inputs, right.load([depth, GATES + first_column]), gates)
        if GATED:
            values = tl.dot(inputs, right.load([depth, first_column]), values)

    rows = first_row + tl.arange(0, BLOCK_ROWS)
    is_row, long_rows = rows < token_count, rows.to(tl.int64)[:, None]
    gate_parts, value_parts = _split_columns(gates, SUBTILES), _split_columns(values, SUBTILES)
    for part in tl.static_range(SUBTILES):
        gate, value = gate_parts[part], value_parts[part]
        columns = first_column + part * SUBTILE_COLUMNS + tl.arange(0, SUBTILE_COLUMNS)
        is_column = (columns < MLP_WIDTH) | (MLP_WIDTH % BLOCK_COLUMNS == 0)
        if bias is not None:
            gate += tl.load(bias + GATES + columns, is_column, 0.0)[None, :]
            if GATED:
                value += tl.load(bias + columns, is_column, 0.0)[None, :]
        activated, derivative = _activate(gate, ACTIVATION)
        if dropout_keys is not None:
            row_keys = tl.load(dropout_keys + rows, is_row, 0)
            factors = compute_dropout_factors(row_keys, columns, DROPOUT_RATE)
            activated, derivative = activated * factors, derivative * factors
        mask = is_row[:, None] & is_column[None, :]
        if derivatives is not None:
            pointers = derivatives + long_rows * PRODUCT_WIDTH + columns[None, :]
            if GATED:
                tl.store(pointers, activated, mask)
                derivative *= value
            tl.store(pointers + GATES, derivative, mask)
        if GATED:
            activated *= value
        tl.store(hidden + long_rows * MLP_WIDTH + columns[None, :], activated, mask)


@triton.jit
def _mlp_backward_kernel(
    output_grad: tl.tensor,
    weights: tl.tensor,
    derivatives: tl.tensor,
    product_grad: tl.tensor,
    bias_grads: tl.tensor | None,
    token_count: tl.tensor,
    WIDTH: tl.constexpr,
    MLP_WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    SUBTILES: tl.constexpr,
) -> None:
    PRODUCT_WIDTH: tl.constexpr = MLP_WIDTH * (2 if GATED else 1)
    SUBTILE_COLUMNS: tl.constexpr = BLOCK_COLUMNS // SUBTILES
    left = _as_descriptor(output_grad, token_count, WIDTH, BLOCK_ROWS, BLOCK_DEPTH)
    right = _as_descriptor(weights, MLP_WIDTH, WIDTH, BLOCK_COLUMNS, BLOCK_DEPTH)
    row_block, column_block = _locate_tile(token_count, MLP_WIDTH, BLOCK_ROWS, BLOCK_COLUMNS)
    first_row, first_column = row_block * BLOCK_ROWS, column_block * BLOCK_COLUMNS
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for depth in range(0, WIDTH, BLOCK_DEPTH):
        total = tl.dot(
            left.load([first_row, depth]), tl.trans(right.load([first_column, depth])), total
        )
    # Rounded as cuBLAS would, which halves the bytes that change layout in shared memory.
    hidden_grads = _split_columns(total.to(product_grad.dtype.element_ty), SUBTILES)

    rows = first_row + tl.arange(0, BLOCK_ROWS)
    for part in tl.static_range(SUBTILES):
        columns = first_column + part * SUBTILE_COLUMNS + tl.arange(0, SUBTILE_COLUMNS)
        is_column = (columns < MLP_WIDTH) | (MLP_WIDTH % BLOCK_COLUMNS == 0)
        mask = (rows < token_count)[:, None] & is_column[None, :]
        for half in tl.static_range(0, PRODUCT_WIDTH, MLP_WIDTH):
            offsets = rows.to(tl.int64)[:, None] * PRODUCT_WIDTH + (half + columns)[None, :]
            gradient = hidden_grads[part] * tl.load(derivatives + offsets, mask, 0.0)
            tl.store(product_grad + offsets, gradient, mask)
            if bias_grads is not None:
                pointers = bias_grads + row_block * PRODUCT_WIDTH + half + columns
                tl.store(pointers, tl.sum(gradient.to(tl.float32), 0), is_column)
