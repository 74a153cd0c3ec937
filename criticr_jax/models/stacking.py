"""Runs a stack of layers, trading memory against time as the device and the caller ask."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

KEPT = "kept"


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["values"], meta_fields=["mesh_axis", "axis"]
)
@dataclasses.dataclass(frozen=True)
class Part:
    """This device's part of a weight. A layer joins its parts only while it runs."""

    values: jax.Array
    mesh_axis: str
    axis: int
    """Counted from the end, so that it also holds for one layer's slice."""


def join_parts(weights: Any) -> Any:
    def join(leaf: Any) -> Any:
        if not _is_part(leaf):
            return leaf
        axis = leaf.values.ndim + leaf.axis
        return jax.lax.all_gather(leaf.values, leaf.mesh_axis, axis=axis, tiled=True)

    return jax.tree.map(join, weights, is_leaf=_is_part)


def keep(values: jax.Array) -> jax.Array:
    """Marks a result that is dear to compute, so that the backward pass need not redo it."""
    return checkpoint_name(values, KEPT)


def run_stack(
    run_layer: Callable[[jax.Array, Any], jax.Array],
    states: jax.Array,  # [tokens, width]
    stacked: Any,  # arrays with a leading axis of layers
    *,
    platform: str,
    remat: bool,
) -> jax.Array:
    """With `remat`, only each layer's input is stored, and the backward pass redoes the layer."""

    def step(states: jax.Array, layer: Any) -> tuple[jax.Array, None]:
        return run_layer(states, join_parts(layer)), None

    in_parts = any(map(_is_part, jax.tree.leaves(stacked, is_leaf=_is_part)))
    if platform == "gpu" and not (remat or in_parts):
        # A loop would copy every activation into and out of its stack.
        leaves, structure = jax.tree.flatten(stacked)
        # One cast for each stack of matrices. Without the barrier XLA would join the layers'
        # gradients inside the optimizer's update, once for each moment.
        leaves = [
            jax.lax.optimization_barrier(leaf.astype(states.dtype)) if leaf.ndim == 3 else leaf
            for leaf in leaves
        ]
        # Traced and lowered once for all layers.
        run_step = jax.jit(step)
        for layer_leaves in zip(*map(jnp.unstack, leaves), strict=True):
            states, _ = run_step(states, jax.tree.unflatten(structure, layer_leaves))
        return states
    # A loop compiles sooner. Redoing the cheap steps also drops each layer's joined weights.
    policy = None if remat else jax.checkpoint_policies.save_only_these_names(KEPT)
    return jax.lax.scan(jax.checkpoint(step, policy=policy, prevent_cse=False), states, stacked)[0]


def _is_part(leaf: Any) -> bool:
    return isinstance(leaf, Part)
