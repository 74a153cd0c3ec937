"""Searches every part of a ScaNN index, and merges their hits."""

import functools
import os
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from criticr_jax.data.locations import Location
from criticr_jax.data.seals import require_whole
from criticr_jax.data.storage import local_copy
from criticr_jax.retrieval import scann_parts
from criticr_jax.retrieval.rankings import BestRows, Ranking
from criticr_jax.retrieval.shards import REMEDY

_FEWEST_IN_THREAD, _MOST_IN_THREAD = 32, 256


class Effort(TypedDict):
    k: int
    leaves: int
    """Searched in each part."""
    reorder: int
    """Candidates from each part that are scored again precisely."""


class Tuning(Effort):
    recall: float
    """On the half of the sample queries that did not choose the effort."""


def serialize_tuning(tuning: Tuning) -> dict[str, Any]:
    """Returns one entry of an index result's `scann` list, with the keys of format version 1."""
    return {
        "k": tuning["k"],
        "leaves": tuning["leaves"],
        "reorder": tuning["reorder"],
        "recall": tuning["recall"],
    }


def deserialize_tuning(record: Mapping[str, Any]) -> Tuning:
    """Reverses `serialize_tuning`."""
    return Tuning(
        k=record["k"], leaves=record["leaves"], reorder=record["reorder"], recall=record["recall"]
    )


class ScannSearch:
    def __init__(self, index: Location, result: Mapping[str, Any]) -> None:
        self._tunings = list(map(deserialize_tuning, result["scann"]))
        spans = scann_parts.split_rows(result["rows"], result["scann_parts"])
        self._parts = {}
        for span in spans:
            part = index / scann_parts.FOLDER / scann_parts.part_name(span)
            require_whole(part, REMEDY)
            with local_copy(part) as folder:
                self._parts[span.start] = scann_parts.load_part(folder)

    def tuning_for(self, k: int) -> Tuning | None:
        return next((tuning for tuning in self._tunings if tuning["k"] >= k), None)

    def __call__(self, queries: np.ndarray, effort: Effort) -> list[Ranking]:
        best = BestRows(len(queries), effort["k"])
        for first_row, part in self._parts.items():
            best.add(first_row, *search_part(part, queries, effort))
        return best.rankings()


def search_part(part: Any, queries: np.ndarray, effort: Effort) -> tuple[np.ndarray, np.ndarray]:
    """ScaNN fills missing hits with row 0 and a NaN score."""
    share = min(-(-len(queries) // (os.cpu_count() or 1)), _MOST_IN_THREAD)
    search = part.search_batched
    if len(queries) >= 2 * _FEWEST_IN_THREAD:
        search = functools.partial(
            part.search_batched_parallel, batch_size=max(share, _FEWEST_IN_THREAD)
        )
    return search(
        np.ascontiguousarray(queries),
        final_num_neighbors=effort["k"],
        pre_reorder_num_neighbors=effort["reorder"],
        leaves_to_search=effort["leaves"],
    )
