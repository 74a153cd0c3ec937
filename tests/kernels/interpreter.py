"""Runs the kernels in Triton's interpreter, so that their tests need no GPU."""

import functools
import threading

import jax
import jax_triton
import numpy as np
import torch
import triton
from triton.runtime.interpreter import InterpretedFunction, _patch_lang
from triton.tools.tensor_descriptor import TensorDescriptor

from criticr_jax.models.kernels import launch

# The interpreter's state is global, and each simulated device calls it from its own thread.
_LOCK = threading.Lock()


@functools.cache
def _rewrite_function(function):
    return InterpretedFunction(function).rewrite()


def use_interpreter(monkeypatch, compute_capability=9.0):
    """Replaces jax-triton's call. Returns a list that gains each kernel's name as it runs."""
    executed = []

    def convert_operand(operand):
        if isinstance(operand, jax_triton.TensorDescriptor):
            base = convert_operand(operand.base)
            return TensorDescriptor.from_tensor(base, list(operand.block_shape))
        return torch.from_numpy(np.array(operand))

    def call_interpreter(*, kernel, grid, name, out_type, **arguments):
        kinds = jax.Array | jax_triton.TensorDescriptor
        operands = {key: value for key, value in arguments.items() if isinstance(value, kinds)}
        missing = [p.name for p in kernel.params if p.name not in arguments and not p.has_default]

        def run_kernel(operands):
            # NaN shows any element that the kernel does not write.
            outputs = [np.full(output.shape, np.nan, output.dtype) for output in out_type]
            tensors = {key: convert_operand(value) for key, value in operands.items()}
            tensors |= dict(zip(missing, map(torch.from_numpy, outputs), strict=True))
            with _LOCK:
                executed.append(name)
                # Triton's own helpers, such as tl.zeros, reach the language by another module.
                patches = _patch_lang(triton.language.zeros.fn)
                try:
                    InterpretedFunction(kernel.fn)[grid](**arguments | tensors)
                finally:
                    patches.restore()
            return outputs

        return jax.pure_callback(run_kernel, out_type, operands)

    def call_device_function(function, *arguments, **options):
        return _rewrite_function(function.fn)(*arguments, **options)

    monkeypatch.setattr(jax_triton, "triton_call", call_interpreter)
    monkeypatch.setattr(triton.JITFunction, "__call__", call_device_function)
    monkeypatch.setattr(launch, "get_compute_capability", lambda: compute_capability)
    return executed
