"""Computes every iteration's features, training the regressors on the way. Each step resumes."""

import contextlib
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from criticr_jax.data.hosts import Hosts
from criticr_jax.data.progress import progress
from criticr_jax.data.retriever import LocalIndex, Retriever
from criticr_jax.data.storage import publish, remove
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.regressor import Regressor, find_base, write_untrained
from criticr_jax.models.saving import WHOLE_MODEL, save_embedder
from criticr_jax.models.settings import ModelSettings
from criticr_jax.models.tokens import Tokens
from criticr_jax.stopping.features import LISTS, SIMILARITY, SOURCES
from criticr_jax.stopping.relations import MARKERS, RELATIONS, SHARED
from criticr_jax.stopping.runs import Runs
from criticr_jax.stopping.settings import StopperSettings
from criticr_jax.stopping.sources import Memory, Source
from criticr_jax.stopping.store import Store
from criticr_jax.training.checkpoints import CHECKPOINTS, Checkpoints
from criticr_jax.training.regression import train_regressor

logger = logging.getLogger(__name__)

OpenRetriever = Callable[[], contextlib.AbstractContextManager[Retriever]]

_RUNS_AT_ONCE, _TEXTS_AT_ONCE = 512, 8192


def extract_unsupervised(
    name: str, runs: Runs, store: Store, settings: StopperSettings, open_index: OpenRetriever | None
) -> None:
    if store.has_features(name):
        return
    if name == SIMILARITY:
        encoder = ModelSettings.taken_from(
            store.compute_settings, model=settings.encoder, pooling="mean"
        )
        with publish(store.model(name), last=WHOLE_MODEL) as staging:
            save_embedder(Embedder(encoder), staging)
    with open_index() if open_index and name == LISTS else contextlib.nullcontext() as retriever:
        if isinstance(retriever, LocalIndex):
            store.write_terms(retriever.term_counts())
        source = store.open_source(name, retriever, terms=isinstance(retriever, LocalIndex))
        store.write_features(name, extract(name, source, runs, np.ones(len(runs.each), bool)))


def extract_supervised(
    name: str, runs: Runs, trains: np.ndarray, store: Store, settings: StopperSettings, hosts: Hosts
) -> None:
    """The runs that a regressor `trains` on get no features from it."""
    if not hosts.on_leader((store.model(name) / WHOLE_MODEL).is_file):
        _train(name, runs.subset(trains), store, settings, hosts)

    def finish() -> None:
        remove(store.training(name) / CHECKPOINTS)
        if not store.has_features(name):
            source = store.open_source(name, None, terms=False)
            store.write_features(name, extract(name, source, runs, ~trains))

    hosts.on_leader(finish)


def extract(name: str, source: Source, runs: Runs, chosen: np.ndarray) -> dict[str, np.ndarray]:
    """Each feature for each row, with its `tokens` and `retrievals`. NaN for other runs."""
    columns = [*SOURCES[name], "tokens", "retrievals"]
    table = np.full((len(runs.numbers), len(columns)), np.nan)
    first_row, wanted = np.cumsum(runs.lengths) - runs.lengths, np.flatnonzero(chosen)
    with progress(f"Features ({name})", int(runs.lengths[wanted].sum())) as advance:
        for start in range(0, len(wanted), _RUNS_AT_ONCE):
            memories = {run: Memory() for run in wanted[start : start + _RUNS_AT_ONCE].tolist()}
            for place in range(runs.lengths[list(memories)].max()):
                going = [run for run in memories if place < runs.lengths[run]]
                found = source([(runs.each[run].iterations[place], memories[run]) for run in going])
                table[first_row[going] + place] = [
                    [*map(one.values.__getitem__, SOURCES[name]), one.tokens, one.retrievals]
                    for one in found
                ]
                advance(len(going))
    return dict(zip(columns, table.T, strict=True))


def _train(name: str, runs: Runs, store: Store, settings: StopperSettings, hosts: Hosts) -> None:
    relation, out = RELATIONS[name], store.training(name)
    targets = np.stack([runs.targets[target] for target in relation.outputs.values()], axis=1)
    rows = np.flatnonzero(np.isfinite(targets).any(1))
    logger.info("Training the regressor %s on %d iterations.", name, len(rows))
    means = np.ma.masked_invalid(targets).mean(0).filled(0).tolist()
    with tempfile.TemporaryDirectory() as scratch:
        untrained, labels = Path(scratch), dict(zip(relation.outputs.values(), means, strict=True))
        write_untrained(find_base(settings.encoder), untrained, MARKERS, labels, settings.seed)
        regressor = Regressor(untrained, store.compute_settings)
        pairs = [
            relation.read(runs.each[run].iterations[number - 1])
            for run, number in zip(
                runs.run_of[rows].tolist(), runs.numbers[rows].tolist(), strict=True
            )
        ]
        starts = range(0, len(pairs), _TEXTS_AT_ONCE)
        tokens = Tokens.join([regressor.tokenize(pairs[at : at + _TEXTS_AT_ONCE]) for at in starts])
        training = settings.training(shared=name in SHARED)
        steps = train_regressor(regressor.model, tokens, targets[rows], training, out, hosts)[
            "steps"
        ]

        def export() -> None:
            with Checkpoints(out, read_only=True) as checkpoints:
                checkpoints.restore_into(regressor.model, steps)
            with publish(store.model(name), last=WHOLE_MODEL) as staging:
                regressor.save(untrained, staging)

        hosts.on_leader(export)
