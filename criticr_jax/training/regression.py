"""Fine-tunes a cross-encoder to predict numbers from texts."""

from typing import Any, NamedTuple

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from criticr_jax.data.hosts import Hosts
from criticr_jax.data.locations import Location
from criticr_jax.models.heads import PairScorer
from criticr_jax.models.kernels.selection import agree_on_kernels
from criticr_jax.models.machine import find_machine
from criticr_jax.models.packing import Stream
from criticr_jax.models.tokens import Tokens
from criticr_jax.training.fitting import fit_in_memory
from criticr_jax.training.layout import Layout, StepSize
from criticr_jax.training.loop import Task
from criticr_jax.training.mesh import Placement
from criticr_jax.training.settings import RegressionSettings
from criticr_jax.training.streams import StreamPacker, even_batches, most_tokens
from criticr_jax.training.update import Metrics, Objective


class Batch(NamedTuple):
    streams: Stream  # stacked on a leading axis
    targets: Any  # float32 [streams, rows, outputs]; NaN where there is no text, or no target


def train_regressor(
    model: PairScorer,
    tokens: Tokens,
    targets: np.ndarray,  # float [texts, outputs]; NaN where unknown
    settings: RegressionSettings,
    out: Location,
    hosts: Hosts,
) -> dict[str, Any]:
    """Leaves checkpoints in `out`, and resumes from them. The model's weights stay as they are."""
    agree_on_kernels(model.encoder, hosts)
    rows = np.arange(len(targets))
    schedule = even_batches(
        tokens.lengths, rows, settings.batch_size, settings.epochs, settings.seed
    )
    size = StepSize(
        encoder=model.encoder.config,
        machine=find_machine(hosts),
        bfloat16=model.encoder.compute.bfloat16,
        triton=model.encoder.compute.triton,
        queries=0,
        tokens=most_tokens(tokens, np.asarray, schedule),
        longest=int(tokens.lengths.max()),
    )
    graph, state = nnx.split(model)

    def make_task(layout: Layout, placement: Placement) -> Task:
        packer = StreamPacker(
            tokens, np.asarray, schedule, placement, layout.tokens_per_chunk, model.encoder.compute
        )

        def pack_batch(rows: np.ndarray) -> Batch:
            streams, texts = packer(rows)
            own = texts[packer.own]
            wanted = np.where(own[..., None] >= 0, targets[own], np.nan)
            return Batch(streams, wanted.astype(np.float32))

        return Task(
            objective=regression_objective(graph, settings, placement, remat=layout.remat),
            weights=nnx.to_pure_dict(state),
            placement=placement,
            training=grain.MapDataset.source(schedule).map(pack_batch),
            epochs=settings.epochs,
            validation=grain.MapDataset.source([]),
        )

    return fit_in_memory(make_task, size, settings, out, hosts)


def regression_objective(
    graph: nnx.GraphDef, settings: RegressionSettings, placement: Placement, *, remat: bool
) -> Objective:
    penalize = optax.huber_loss if settings.loss == "huber" else jnp.square

    def summed_loss(weights: Any, chunk: Batch) -> jax.Array:
        errors = nnx.merge(graph, weights)(chunk.streams, remat=remat) - chunk.targets
        return jnp.sum(penalize(jnp.where(jnp.isnan(chunk.targets), 0, errors)))

    def objective(weights: Any, batch: Batch, _seed: jax.Array | None) -> Metrics:
        known = jnp.sum(~jnp.isnan(batch.targets))
        total = placement.sum_over_streams(summed_loss, weights, batch)
        return {"loss": total / known, "examples": known}

    return objective
