"""Critic-Embed's objective: InfoNCE over in-batch positives and a query's own hard negatives."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from criticr_jax.models.layers import unit_length
from criticr_jax.models.packing import Stream
from criticr_jax.training.batches import Batch
from criticr_jax.training.mesh import Placement
from criticr_jax.training.settings import TrainingSettings
from criticr_jax.training.update import Objective


def contrastive_objective(
    graph: nnx.GraphDef, settings: TrainingSettings, placement: Placement, *, remat: bool
) -> Objective:
    def encode(weights: Any, stream: Stream, seed: jax.Array | None) -> jax.Array:
        return nnx.merge(graph, weights)(stream, seed, remat=remat)

    def objective(weights: Any, batch: Batch, seed: jax.Array | None) -> dict[str, jax.Array]:
        vectors = placement.encode_streams(encode, weights, batch.streams, seed)
        widths = settings.matryoshka or [vectors.shape[-1]]
        losses = sum(info_nce(unit_length(vectors[:, :width]), batch, settings) for width in widths)
        negatives = batch.competes.sum(1) - 1 + batch.is_negative.sum(1)
        return {
            "loss": jnp.mean(losses / len(widths), where=batch.is_query),
            "negatives_per_query": jnp.mean(negatives, where=batch.is_query),
            "examples": batch.is_query.sum(),
        }

    return objective


def info_nce(
    vectors: jax.Array,  # float32 [texts, dimensions], of unit length
    batch: Batch,
    settings: TrainingSettings,
) -> jax.Array:  # float32 [batch]
    queries = vectors[batch.queries] / settings.temperature
    in_batch = jnp.einsum("qd,pd->qp", queries, vectors[batch.positives], precision="highest")
    hard = (queries[:, None] * vectors[batch.negatives]).sum(-1) * settings.hard_negative_scale
    logits = jnp.concatenate([in_batch, hard], axis=1)
    counted = jnp.concatenate([batch.competes, batch.is_negative], axis=1)
    # Unlike a gather of the diagonal, a masked sum stays on the device that holds the row.
    own = jnp.sum(in_batch, axis=1, where=jnp.eye(len(in_batch), dtype=bool))
    return jax.nn.logsumexp(jnp.where(counted, logits, -jnp.inf), axis=1) - own
