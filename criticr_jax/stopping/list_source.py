"""The features that come from searching again, to a greater depth."""

import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from criticr_jax.data.retriever import LocalIndex, RankedList, Retriever
from criticr_jax.data.words import TermCounts
from criticr_jax.stopping import list_measures as measures
from criticr_jax.stopping.sources import Measured, Memory, Seen

_DEPTH, _OVERLAP_DEPTH = 100, 20


class ListSource:
    def __init__(self, retriever: Retriever, terms: TermCounts | None) -> None:
        """`terms` come from an index on hand. Without them, its hits alone are used."""
        self._retriever, self._terms = retriever, terms

    def __call__(self, seen: Seen) -> list[Measured]:
        own_requests = [
            [at.request, *[(at.question, at.first_instruction)] * (at.number == 1)]
            for at, _ in seen
        ]
        distinct = list(dict.fromkeys(itertools.chain(*own_requests)))
        vectors = max(measures.PAIRED_PASSAGES, *(at.shown for at, _ in seen))
        lists = dict(zip(distinct, self._retrieve(distinct, vectors), strict=True))
        queries = [at.request[0] for at, _ in seen]
        idfs = self._terms.greatest_idf(queries) if self._terms else [math.nan] * len(seen)
        found = []
        for (at, memory), requests, idf in zip(seen, own_requests, idfs, strict=True):
            if at.number == 1:
                memory.question_list = lists[requests[1]].names
            values = _measure_list(lists[at.request], memory, max(1, at.shown), idf)
            memory.lists.append(lists[at.request].names)
            found.append(Measured(values, retrievals=len(set(requests))))
        return found

    def _retrieve(self, requests: list[tuple[str, str]], vectors: int) -> list[RankedList]:
        queries, instructions = map(list, zip(*requests, strict=True))
        if self._terms and isinstance(self._retriever, LocalIndex):
            return self._retriever.ranked_lists(queries, _DEPTH, instructions, vectors)
        return [
            RankedList([hit.name for hit in hits], np.array([hit.score for hit in hits]))
            for hits in self._retriever.search(queries, _DEPTH, instructions)
        ]


def _measure_list(ranked: RankedList, memory: Memory, k: int, idf: float) -> dict[str, float]:
    def overlap(others: Sequence[Sequence[Hashable]], cut: int) -> float:
        scores = (measures.rank_biased_overlap(ranked.names, other, cut) for other in others)
        return max(scores, default=0.0)

    values = {
        "max_int_iter_rbo_k": overlap(memory.lists, k),
        "max_int_iter_rbo_20": overlap(memory.lists, _OVERLAP_DEPTH),
        "topic_drift_rbo_20": overlap([memory.question_list], _OVERLAP_DEPTH),
        "topic_drift_rbo_k": overlap([memory.question_list], k),
        "nqc_score": measures.query_commitment(ranked.scores, idf),
        "a_pair_ratio_score": math.nan,
        "dense_qpp_score": math.nan,
    }
    if ranked.vectors is not None and ranked.query_vector is not None:
        values["a_pair_ratio_score"] = measures.pair_ratio(ranked.vectors, ranked.scores)
        values["dense_qpp_score"] = measures.dense_tightness(
            ranked.query_vector, ranked.vectors[:k]
        )
    return values
