"""The linear and norm layers, and the activations, that the encoder and its heads are made of."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from criticr_jax.models.runtime import Compute

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    # jax.nn's exact GELU goes through erfc, which costs twice as much.
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class Linear(nnx.Module):
    def __init__(self, kernel: np.ndarray, bias: np.ndarray | None) -> None:
        self.kernel = nnx.Param(kernel)  # [inputs, outputs]
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, inputs: jax.Array, compute: Compute | None = None) -> jax.Array:
        """Without `compute` the product is float32, as heads need."""
        return add_bias(self.multiply(inputs, compute), read_optional(self.bias))

    def multiply(self, inputs: jax.Array, compute: Compute | None) -> jax.Array:
        """Returns the product without the bias, which a fused kernel may add."""
        kernel = self.kernel[...]
        if compute is None or not compute.bfloat16:
            return jnp.dot(inputs.astype(jnp.float32), kernel, precision="highest")
        if compute.platform == "cpu":
            return _cpu_product(inputs, kernel)
        return inputs @ kernel.astype(compute.dtype)


class Norm(nnx.Module):
    """LayerNorm, or without a bias RMSNorm, which also leaves the mean in."""

    def __init__(self, scale: np.ndarray, bias: np.ndarray | None, epsilon: float) -> None:
        self.scale = nnx.Param(scale)
        self.bias = None if bias is None else nnx.Param(bias)
        self.epsilon = epsilon

    def __call__(self, inputs: jax.Array) -> jax.Array:  # [tokens, width], of the input's type
        if self.bias is None:
            return _rms_norm(inputs, self.scale[...], self.epsilon)
        return _layer_norm(inputs, self.scale[...], self.bias[...], self.epsilon)


def read_optional(parameter: nnx.Param | None) -> jax.Array | None:
    """Returns the value of a parameter that a layer may lack."""
    return None if parameter is None else parameter[...]


def add_bias(outputs: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Adds a float32 `bias`, if there is one, and keeps the type of `outputs`."""
    return outputs if bias is None else _add_bias(outputs, bias)


def unit_length(vectors: jax.Array) -> jax.Array:
    # Clamping before the root keeps gradients finite for the zero vector of an unused row.
    squared = jnp.square(vectors).sum(-1, keepdims=True)
    return vectors * jax.lax.rsqrt(jnp.maximum(squared, 1e-24))


@jax.custom_vjp
def _add_bias(outputs: jax.Array, bias: jax.Array) -> jax.Array:
    """JAX's own gradient would sum over all tokens in bfloat16."""
    return outputs + bias.astype(outputs.dtype)


_add_bias.defvjp(
    lambda outputs, bias: (_add_bias(outputs, bias), None),
    lambda _, gradient: (gradient, gradient.astype(jnp.float32).sum(0)),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _layer_norm(inputs: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float) -> jax.Array:
    """Computes in float32. JAX's own gradient would also store float32 activations."""
    return _layer_norm_forward(inputs, scale, bias, epsilon)[0]


def _layer_norm_forward(
    inputs: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    wide = inputs.astype(jnp.float32)
    mean = wide.mean(-1, keepdims=True)
    variance = jnp.maximum(jnp.square(wide).mean(-1, keepdims=True) - jnp.square(mean), 0)
    factor = jax.lax.rsqrt(variance + epsilon)
    outputs = (wide - mean) * factor * scale + bias
    return outputs.astype(inputs.dtype), (inputs, mean, factor, scale)


def _layer_norm_gradients(
    _epsilon: float, saved: tuple[jax.Array, ...], gradient: jax.Array
) -> tuple[jax.Array, ...]:
    inputs, mean, factor, scale = saved
    # Without the barrier XLA shares the forward pass's widened copy, and so stores it.
    inputs, gradient = jax.lax.optimization_barrier((inputs, gradient))
    standard, gradient = (inputs.astype(jnp.float32) - mean) * factor, gradient.astype(jnp.float32)
    scaled = gradient * scale
    along = standard * (scaled * standard).mean(-1, keepdims=True)
    of_inputs = (scaled - scaled.mean(-1, keepdims=True) - along) * factor
    return of_inputs.astype(inputs.dtype), (gradient * standard).sum(0), gradient.sum(0)


_layer_norm.defvjp(_layer_norm_forward, _layer_norm_gradients)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _rms_norm(inputs: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    """Computes in float32, and stores as little as `_layer_norm`."""
    return _rms_norm_forward(inputs, scale, epsilon)[0]


def _rms_norm_forward(
    inputs: jax.Array, scale: jax.Array, epsilon: float
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    wide = inputs.astype(jnp.float32)
    factor = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)
    return (wide * factor * scale).astype(inputs.dtype), (inputs, factor, scale)


def _rms_norm_gradients(
    _epsilon: float, saved: tuple[jax.Array, ...], gradient: jax.Array
) -> tuple[jax.Array, ...]:
    inputs, factor, scale = saved
    inputs, gradient = jax.lax.optimization_barrier((inputs, gradient))
    standard, gradient = inputs.astype(jnp.float32) * factor, gradient.astype(jnp.float32)
    scaled = gradient * scale
    of_inputs = (scaled - standard * (scaled * standard).mean(-1, keepdims=True)) * factor
    return of_inputs.astype(inputs.dtype), (gradient * standard).sum(0)


_rms_norm.defvjp(_rms_norm_forward, _rms_norm_gradients)


@jax.custom_vjp
def _cpu_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """XLA uses a CPU's bfloat16 units only for bfloat16 inputs with a float32 result.

    JAX's own gradient would feed that float32 result back in, at half the speed.
    """
    narrow = (side.astype(jnp.bfloat16) for side in (left, right))
    return jnp.dot(*narrow, preferred_element_type=jnp.float32)


def _cpu_product_gradients(
    sides: tuple[jax.Array, jax.Array], gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    left, right = sides
    if left.shape[1] <= gradient.shape[1]:
        right_gradient = _cpu_product(_transposed(left), gradient)
    else:
        right_gradient = _transposed(_cpu_product(_transposed(gradient), left))
    return _cpu_product(gradient, _transposed(right)), right_gradient


def _transposed(matrix: jax.Array) -> jax.Array:
    """XLA folds a plain transpose into the product, which then runs in float32."""
    rows, columns = matrix.shape
    split = matrix.reshape(rows, -1, math.gcd(columns, 32))
    return split.transpose(1, 2, 0).reshape(columns, rows)


_cpu_product.defvjp(lambda *sides: (_cpu_product(*sides), sides), _cpu_product_gradients)
