"""Trains Critic-Embed: from pairs and a base model to checkpoints."""

import collections
import functools
import logging
from typing import Any

import numpy as np
from flax import nnx

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import MANIFEST, claim_folder, open_folder
from criticr_jax.data.hosts import Hosts
from criticr_jax.data.pairs import Pair, read_pairs
from criticr_jax.data.storage import publish
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.kernels.selection import agree_on_kernels
from criticr_jax.models.machine import find_machine
from criticr_jax.models.saving import WHOLE_MODEL, save_embedder
from criticr_jax.models.settings import ModelSettings
from criticr_jax.training import batches
from criticr_jax.training.checkpoints import Checkpoints
from criticr_jax.training.contrastive import contrastive_objective
from criticr_jax.training.examples import Examples, index_pairs, oversample, split_by_question
from criticr_jax.training.fitting import fit_in_memory
from criticr_jax.training.layout import Layout, StepSize
from criticr_jax.training.loop import Task
from criticr_jax.training.mesh import Placement
from criticr_jax.training.serialization import serialize_training_settings
from criticr_jax.training.settings import TrainConfig, TrainingSettings
from criticr_jax.training.streams import most_tokens

logger = logging.getLogger(__name__)

BASE_MODEL = "base"
"""A copy of the base model, so that a checkpoint folder exports by itself on any machine."""


def train_embedder(config: TrainConfig, hosts: Hosts) -> dict[str, Any]:
    pairs = _read_own_pairs(config, hosts)
    embedder = Embedder(ModelSettings.taken_from(config))
    agree_on_kernels(embedder.model.encoder, hosts)
    config.check_widths(embedder.dimensions)
    examples, instruction = index_pairs(pairs, embedder, hosts), _usual_instruction(pairs, hosts)
    del pairs
    settings = TrainingSettings.taken_from(config, epochs=config.epochs_for(len(examples.queries)))
    inputs = {
        "encoder": embedder.fingerprint,
        "pairs": examples.fingerprint,
        "precision": config.precision,
        **serialize_training_settings(settings),
    }

    def save_base() -> None:
        with publish(config.out / BASE_MODEL, last=WHOLE_MODEL) as staging:
            save_embedder(embedder, staging, instruction)

    with claim_folder(config.out, "training", inputs, hosts) as folder:
        if folder.result and hosts.on_leader(lambda: _has_best(config, folder.result)):
            return folder.result
        folder.reopen()
        hosts.on_leader(save_base)
        outcome = _train(examples, embedder, config, hosts)
        return folder.finish({"hub_name": embedder.hub_name, **outcome})


def _train(
    examples: Examples, embedder: Embedder, config: TrainConfig, hosts: Hosts
) -> dict[str, Any]:
    training, validation = split_by_question(
        examples.questions, config.validation_fraction, config.seed
    )
    rows = oversample(examples, training, config.oversample)
    epochs = config.epochs_for(len(examples.queries))
    schedule = batches.shuffled_batches(examples, rows, config.batch_size, epochs, config.seed)
    held_out = batches.ordered_batches(validation, config.batch_size)
    counts = {
        "training_pairs": len(training),
        "validation_pairs": len(validation),
        "truncated_texts": examples.tokens.truncated,
    }
    machine, encoder = find_machine(hosts), embedder.model.encoder
    logger.info(
        "Training on %d %s device(s) for %d steps on %d pairs, with %d more for validation. "
        "%d texts were cut at %d tokens.",
        *(machine.devices, machine.platform, len(schedule), *counts.values()),
        embedder.description.max_length,
    )
    size = StepSize(
        encoder=encoder.config,
        machine=machine,
        bfloat16=encoder.compute.bfloat16,
        triton=encoder.compute.triton,
        queries=len(schedule[0]),
        tokens=most_tokens(
            examples.tokens, functools.partial(batches.texts_in, examples), schedule
        ),
        longest=int(np.max(examples.tokens.lengths)),
    )
    graph, state = nnx.split(embedder.model)

    def make_task(layout: Layout, placement: Placement) -> Task:
        chunk = layout.tokens_per_chunk
        return Task(
            objective=contrastive_objective(graph, config, placement, remat=layout.remat),
            weights=nnx.to_pure_dict(state),
            placement=placement,
            training=batches.pack_batches(examples, schedule, placement, chunk, encoder.compute),
            epochs=epochs,
            validation=batches.pack_batches(examples, held_out, placement, chunk, encoder.compute),
        )

    return counts | fit_in_memory(make_task, size, config, config.out, hosts)


def _has_best(config: TrainConfig, result: Any) -> bool:
    with Checkpoints(config.out, read_only=True) as checkpoints:
        return checkpoints.best_step == result["best_step"]


def _read_own_pairs(config: TrainConfig, hosts: Hosts) -> list[tuple[int, Pair]]:
    share = hosts.index, hosts.count
    if (config.pairs / MANIFEST).is_file():
        open_folder(config.pairs, "pairs")
        from criticr_jax.data.pair_dataset import read_pair_dataset

        return read_pair_dataset(config.pairs, share)
    pairs = read_pairs(config.pairs, config, share)
    if not any(hosts.gather(len(pairs))):
        raise CriticrError(f"{config.pairs} holds no pairs. Give lines with query, pos and neg.")
    return pairs


def _usual_instruction(pairs: list[tuple[int, Pair]], hosts: Hosts) -> str:
    """The exported model's query prompt takes it, so that it is used as it was trained."""
    own = collections.Counter(pair.instruction for _, pair in pairs)
    counts = sum(map(collections.Counter, hosts.gather(own)), collections.Counter[str]())
    return max(sorted(counts), key=counts.__getitem__)
