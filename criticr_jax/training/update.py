"""One optimiser step, over all devices."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from criticr_jax.models.dropout import fold_in
from criticr_jax.models.runtime import compile_function
from criticr_jax.training.mesh import Placement
from criticr_jax.training.optimizer import learning_rate, make_optimizer
from criticr_jax.training.settings import LoopSettings

State = dict[str, Any]
Metrics = dict[str, jax.Array]
Objective = Callable[[Any, Any, jax.Array | None], Metrics]
"""From weights, a batch and a dropout seed (None to validate) to means, `loss` among them,
and the number of `examples` that they are over."""


class StepTooLargeError(Exception):
    """Known from the compiled program, so every host raises it alike."""


class Update:
    def __init__(
        self,
        objective: Objective,
        weights: Any,
        settings: LoopSettings,
        steps: int,
        placement: Placement,
    ) -> None:
        optimizer = make_optimizer(settings, steps)

        def begin(weights: Any) -> State:
            return {"weights": weights, "optimizer": optimizer.init(weights)}

        def update(state: State, batch: Any, step: jax.Array) -> tuple[State, Metrics]:
            def loss(weights: Any) -> tuple[jax.Array, Metrics]:
                metrics = objective(weights, batch, fold_in(fold_in(seed, 0), step))
                return metrics["loss"], metrics

            seed = jnp.uint32(settings.seed)
            gradients, metrics = jax.grad(loss, has_aux=True)(state["weights"])
            changes, moments = optimizer.update(gradients, state["optimizer"], state["weights"])
            metrics |= {
                "gradient_norm": optax.tree.norm(gradients),
                "learning_rate": jnp.asarray(learning_rate(settings, steps)(step - 1)),
            }
            weights = optax.apply_updates(state["weights"], changes)
            return {"weights": weights, "optimizer": moments}, metrics

        shapes = jax.eval_shape(begin, weights)
        shardings = placement.shardings(shapes)
        self.state_shapes = jax.tree.map(
            lambda leaf, at: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=at),
            shapes,
            shardings,
        )
        self.begin = compile_function(begin, donate_argnums=0, out_shardings=shardings)
        self.function = compile_function(
            update, donate_argnums=0, out_shardings=(shardings, placement.everywhere)
        )
        self.compile_seconds = self.first_run_seconds = 0.0
        self.device_memory = 0
        self._program: Any = None

    def compile(self, batch: Any, device_memory: int) -> None:
        """Once for the run: a batch of another shape is an error."""
        started = time.monotonic()
        try:
            self._program = self.function.lower(self.state_shapes, batch, np.int32(1)).compile()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise StepTooLargeError from error
        self.compile_seconds = time.monotonic() - started
        self.device_memory = program_memory(self._program)
        if self.device_memory > device_memory:
            raise StepTooLargeError

    def __call__(self, state: State, batch: Any, step: int) -> tuple[State, Metrics]:
        started = time.monotonic()
        result = self._program(state, batch, np.int32(step))
        if not self.first_run_seconds:
            jax.block_until_ready(result)
            self.first_run_seconds = time.monotonic() - started
        return result


def program_memory(program: jax.stages.Compiled) -> int:
    """The bytes that it takes on one device."""
    sizes: Any = program.memory_analysis()
    kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return kept + sizes.temp_size_in_bytes
