"""Ranks an index's passages by their vectors, with the embedder that made them."""

import functools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import Folder, describe_differences
from criticr_jax.data.locations import Location, to_location
from criticr_jax.data.retriever import RankedList
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.serialization import deserialize_overrides, serialize_overrides
from criticr_jax.models.settings import ModelSettings
from criticr_jax.retrieval.approximate import Effort, ScannSearch
from criticr_jax.retrieval.exact import ExactSearch
from criticr_jax.retrieval.rankings import Ranking
from criticr_jax.retrieval.settings import OpenIndexSettings
from criticr_jax.retrieval.shards import VectorShards

logger = logging.getLogger(__name__)

# Room for an instruction and a long question. Each further width would slow every start.
_WARM_QUERY_TOKENS = 128


class DenseSearch:
    def __init__(self, folder: Folder, settings: OpenIndexSettings) -> None:
        assert folder.result is not None
        path, reference = folder.path, folder.result["model"]
        model = settings.model or reference.get("hub_name") or _find_folder(path, reference)
        overrides = deserialize_overrides(reference["overrides"])
        self._embedder = Embedder(ModelSettings.taken_from(settings, model=model, **overrides))
        if changes := describe_differences(folder.inputs["encoder"], self._embedder.fingerprint):
            raise CriticrError(
                f"{path} was built with another encoder than {model}: {changes}. "
                "Give the model that built it with --model, or index again."
            )
        self._shards = VectorShards.of_index(path, folder.result)
        self._shards.check()
        self._scann = ScannSearch(path, folder.result) if "scann" in folder.result else None
        self._reported_depths: set[int] = set()

    def __call__(
        self, queries: Sequence[str], k: int, instructions: Sequence[str] | None
    ) -> list[Ranking]:
        return self._rank(self._embedder.embed(queries, "query", instructions), k)

    def ranked_lists(
        self, queries: Sequence[str], k: int, instructions: Sequence[str], vectors: int
    ) -> list[RankedList]:
        asked = self._embedder.embed(queries, "query", instructions)
        rankings = self._rank(asked, k)
        wanted = np.unique(np.concatenate([rows[:vectors] for rows, _ in rankings]))
        stored = self._shards.take(wanted)
        return [
            RankedList(rows.tolist(), scores, query, stored[wanted.searchsorted(rows[:vectors])])
            for query, (rows, scores) in zip(asked, rankings, strict=True)
        ]

    def warm_up(self) -> None:
        self._embedder.warm_up(_WARM_QUERY_TOKENS)
        if self._scann is None:
            self._exact.warm_up()

    def _rank(self, vectors: np.ndarray, k: int) -> list[Ranking]:
        # Beyond the depths that ScaNN was tuned for, its recall is unknown.
        if self._scann is None or (tuning := self._scann.tuning_for(k)) is None:
            return self._exact(vectors, k)
        if tuning["k"] not in self._reported_depths:
            self._reported_depths.add(tuning["k"])
            logger.info("ScaNN's measured recall@%d is %.3f.", tuning["k"], tuning["recall"])
        return self._scann(vectors, Effort(k=k, leaves=tuning["leaves"], reorder=tuning["reorder"]))

    @functools.cached_property
    def _exact(self) -> ExactSearch:
        # ScaNN already holds one copy of the vectors.
        return ExactSearch(self._shards, stream=True if self._scann else None)


def model_reference(index: Location, embedder: Embedder) -> dict[str, Any]:
    """How an index finds its model again."""
    overrides = serialize_overrides(embedder.settings)
    if embedder.hub_name:
        # A snapshot's folder is named for its commit, which stays when the model is updated.
        return {"hub_name": f"{embedder.hub_name}@{embedder.folder.name}", "overrides": overrides}
    model, index = (
        place.expanduser().resolve() if isinstance(place, Path) else place
        for place in (to_location(embedder.settings.model), index)
    )
    # Twice, so that it is found whether the index moves alone or with it.
    nearby = [os.path.relpath(str(model), str(index))] if type(model) is type(index) else []
    return {"folders": [*nearby, str(model)], "overrides": overrides}


def _find_folder(index: Location, reference: dict[str, Any]) -> str:
    *nearby, absolute = reference["folders"]
    for place in [*((index / name).resolve() for name in nearby), to_location(absolute)]:
        if place.is_dir():
            return str(place)
    raise CriticrError(
        f"The model of {index} is no longer at {absolute}. Give its new folder with --model."
    )
