"""Fills an index's missing shards, on every device of every host."""

import concurrent.futures
import contextlib
import itertools
import logging
import queue
import threading
from collections.abc import Callable

import jax
import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.hosts import Hosts
from criticr_jax.data.locations import Location
from criticr_jax.data.progress import Advance, progress
from criticr_jax.models.embedder import Embedder
from criticr_jax.retrieval.array_file import ArrayFile
from criticr_jax.retrieval.passage_store import PassageStore
from criticr_jax.retrieval.shards import VectorShards

logger = logging.getLogger(__name__)

# While one shard has the device, one is being tokenised and one written.
SHARDS_PER_DEVICE = 3
_MOST_ERROR_IN_GIVEN = 0.05
_CHECKED_ROWS = 16


def encode_missing(
    shards: VectorShards, store: PassageStore, embedder: Embedder, hosts: Hosts
) -> None:
    truncated, calls, startup_lock = [], itertools.count(), threading.Lock()

    def encode(span: range, device: int, advance: Advance) -> np.ndarray:
        # A device's weights are transferred while its first shard is tokenised.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            transfer = pool.submit(embedder.get_runner, device)
            # Tokenised together, the first shards would all end late, with the device idle.
            with startup_lock if next(calls) < SHARDS_PER_DEVICE else contextlib.nullcontext():
                tokens = embedder.tokenize(store.contents(span), "passage")
        transfer.result()
        truncated.append(tokens.truncated)
        return embedder.embed_tokens(tokens, device, advance)

    if rows := _fill(shards, hosts, "Encoding", encode):
        cut, limit = sum(hosts.gather(sum(truncated))), embedder.description.max_length
        logger.info("Encoded %d passages; %d were cut at %d tokens.", rows, cut, limit)


def copy_missing(shards: VectorShards, path: Location, hosts: Hosts) -> None:
    given = _open_given(path)

    def copy(span: range, _: int, advance: Advance) -> np.ndarray:
        advance(len(span))
        return given.read(span.start, span.stop)

    _fill(shards, hosts, "Copying vectors", copy)


def check_given(
    path: Location, shards: VectorShards, store: PassageStore, embedder: Embedder, *, compare: bool
) -> None:
    """Vectors from another model or row order would search without complaint, and wrongly."""
    given, shape = _open_given(path), (shards.rows, shards.dimensions)
    if given.shape != shape or given.dtype.kind != "f":
        raise CriticrError(
            f"{path} holds {given.dtype} of shape {given.shape}, but this corpus and "
            f"model need floats of shape {shape}. Encode it again."
        )
    if not all(np.isfinite(given.read(span.start, span.stop)).all() for span in shards.spans()):
        raise CriticrError(f"{path} holds values that are not finite. Encode it again.")
    if not compare:
        return
    rows = np.linspace(0, shards.rows - 1, _CHECKED_ROWS).astype(int)
    ours, theirs = embedder.embed(store.contents(rows), "passage"), given.read_runs(rows, rows + 1)
    error = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(ours, axis=1)
    if error.max() > _MOST_ERROR_IN_GIVEN:
        raise CriticrError(
            f"Row {rows[error.argmax()]} of {path} is not {embedder.settings.model}'s vector for "
            "that passage. Check the model, its prompt, normalisation and the order of rows; "
            "or, if they are meant to differ, give --no-check-vectors."
        )


def _open_given(path: Location) -> ArrayFile:
    return ArrayFile(path, "Save the vectors again with numpy.save, in C order.")


def _fill(
    shards: VectorShards,
    hosts: Hosts,
    label: str,
    make: Callable[[range, int, Advance], np.ndarray],
) -> int:
    """Returns how many rows all hosts wrote. `make` is also told which device to use."""
    missing = [
        range(*edges)
        for edges in hosts.on_leader(lambda: [(s.start, s.stop) for s in shards.missing()])
    ]
    own, turns = hosts.share_of(missing), queue.SimpleQueue[int]()
    for device in list(range(jax.local_device_count())) * SHARDS_PER_DEVICE:
        turns.put(device)

    def write(span: range) -> None:
        device = turns.get()
        try:
            shards.write(span, make(span, device, advance))
        finally:
            turns.put(device)

    if own:
        with (
            progress(label, sum(map(len, own))) as advance,
            concurrent.futures.ThreadPoolExecutor(turns.qsize()) as pool,
        ):
            # At a failure, leaving `map` cancels the shards not yet begun.
            list(pool.map(write, own))
    hosts.gather()
    return sum(map(len, missing))
