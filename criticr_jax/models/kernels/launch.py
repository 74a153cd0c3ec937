"""Calls a Triton kernel from JAX."""

from typing import Any

import jax
import jax_triton

from criticr_jax.models.kernels.ptx_cache import enable_ptx_cache

# JAX's ptxas assembles the kernels, and may be older than Triton's. PTX 9.0 is CUDA 13.0's.
_BACKEND_OPTIONS = {"ptx_version": 90, "enable_fp_fusion": True}


def launch_kernel(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> dict[str, jax.Array]:
    """Runs `kernel` on `grid`, and returns its outputs by parameter name.

    An argument that is a `jax.ShapeDtypeStruct` is an output, and the kernel sees None as a
    compile-time constant. A size that varies between calls should not be a `tl.constexpr`, so
    that all shapes share one compiled kernel. An argument that is no parameter of the kernel is a
    compiler option, such as `num_warps`.
    """
    enable_ptx_cache()
    outputs = {
        name: arguments.pop(name)
        for name in kernel.arg_names
        if isinstance(arguments.get(name), jax.ShapeDtypeStruct)
    }
    operands = {
        name: arguments.pop(name)
        for name in kernel.arg_names
        if isinstance(arguments.get(name), jax.Array | jax_triton.TensorDescriptor)
    }
    options = {name: arguments.pop(name) for name in arguments.keys() - kernel.arg_names}
    if get_compute_capability() != 9:
        # Register limits are tuned for Hopper, whose products read their operands in shared memory.
        options.pop("maxnreg", None)

    # jax-triton never removes an unused call, as rematerialisation needs. JAX removes a jit.
    @jax.jit
    def call_kernel(operands: dict[str, Any]) -> list[jax.Array]:
        return jax_triton.triton_call(
            kernel=kernel,
            grid=grid,
            name=kernel.__name__,
            out_type=list(outputs.values()),
            backend_options=_BACKEND_OPTIONS | options,
            **operands,
            **arguments,
        )

    return dict(zip(outputs, call_kernel(operands), strict=True))


def get_compute_capability() -> float:
    """Returns the compute capability of this host's GPUs, such as 9.0."""
    return float(jax.local_devices()[0].compute_capability)


def declare_like(array: jax.Array) -> jax.ShapeDtypeStruct:
    """Declares a kernel output with the shape and type of `array`."""
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
