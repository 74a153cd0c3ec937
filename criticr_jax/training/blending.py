"""Weights part of the way from a training run's base model to its best checkpoint."""

import jax
import numpy as np
from flax import nnx

from criticr_jax.data.locations import Location
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.settings import ComputeSettings, ModelSettings
from criticr_jax.training.checkpoints import Checkpoints
from criticr_jax.training.embedder_training import BASE_MODEL


def load_blend(
    training: Location, step: int, blend: float, compute_settings: ComputeSettings
) -> Embedder:
    """A blend of 0 is exactly the base model, and 1 exactly the checkpoint."""
    embedder = Embedder(
        ModelSettings.taken_from(compute_settings, model=str(training / BASE_MODEL))
    )
    base = nnx.to_pure_dict(nnx.state(embedder.model))
    with Checkpoints(training, read_only=True) as checkpoints:
        checkpoints.restore_into(embedder.model, step)

    def mix(before: np.ndarray, after: jax.Array) -> np.ndarray:
        return (1 - blend) * np.asarray(before) + blend * np.asarray(after)

    nnx.update(embedder.model, jax.tree.map(mix, base, nnx.to_pure_dict(nnx.state(embedder.model))))
    return embedder
