import sys

import jax
import numpy as np
import pytest

from criticr_jax import CriticrError
from criticr_jax.retrieval import scann_parts, scann_tuning
from criticr_jax.retrieval.approximate import ScannSearch
from criticr_jax.retrieval.exact import ExactSearch, half_precision_scores
from criticr_jax.retrieval.scann_tuning import tune_scann
from criticr_jax.retrieval.shards import VectorShards

# By platform, so that an install that lacks ScaNN on Linux fails these tests.
needs_scann = pytest.mark.skipif(sys.platform != "linux", reason="ScaNN is for Linux")


def store(folder, vectors, shard_rows=1000, storage="float32"):
    rows, dimensions = vectors.shape
    shards = VectorShards(
        folder=folder, rows=rows, dimensions=dimensions, shard_rows=shard_rows, storage=storage
    )
    for span in shards.spans():
        shards.write(span, vectors[span.start : span.stop])
    return shards


@pytest.mark.parametrize(
    ("rows", "shard_rows", "k", "stream"),
    [
        (5, 2, 9, False),
        (3000, 7, 200, False),
        (70_000, 9999, 10, True),
        (70_000, 70_000, 10, False),
    ],
)
def test_exact_search_equals_a_stable_sort_whatever_the_shards(
    tmp_path, rows, shard_rows, k, stream
):
    random = np.random.default_rng(0)
    # Whole numbers tie often, and negative scores would lose to any padding that leaked.
    vectors = -random.integers(1, 4, (rows, 6)).astype(np.float32) * 257
    queries = random.integers(1, 4, (270, 6)).astype(np.float32)
    found = ExactSearch(store(tmp_path, vectors, shard_rows), stream=stream)(queries, k)
    for query, (found_rows, scores) in list(zip(queries, found, strict=True))[::9]:
        np.testing.assert_array_equal(found_rows, np.argsort(-vectors @ query, kind="stable")[:k])
        np.testing.assert_array_equal(scores, vectors[found_rows] @ query)


def test_half_precision_vectors_are_dealt_to_the_devices_and_scored_in_float32(tmp_path):
    vectors, queries = clustered(150_000, 1), clustered(5, 2)
    search = ExactSearch(store(tmp_path, vectors, 50_000, "float16"))
    blocks = [block for _, block in search._resident]
    assert len({block.device for block in blocks}) == len(blocks) == 3
    assert {block.dtype.name for block in blocks} == {"float16"}
    rounded = vectors.astype(np.float16).astype(np.float64)
    for query, (rows, scores) in zip(queries, search(queries, 20), strict=True):
        np.testing.assert_array_equal(rows, np.argsort(-rounded @ query)[:20])
        np.testing.assert_allclose(scores, rounded[rows] @ query, atol=3e-7)
    with pytest.raises(CriticrError, match="too large for float16"):
        store(tmp_path, vectors * 1e6, 50_000, "float16")


def test_two_float16_halves_of_a_query_score_as_precisely_as_float32():
    sizes = np.float32([1, 1e-12, 1e9, 0])[:, None]
    vectors, queries = clustered(500, 1).astype(np.float16), clustered(4, 2) * sizes
    scores = np.asarray(jax.jit(half_precision_scores)(queries, vectors))
    assert scores.dtype == np.float32
    assert np.all(abs(scores - queries @ vectors.astype(np.float64).T) <= 5e-7 * sizes)


def clustered(count, seed):
    centres = np.random.default_rng(0).normal(size=(50, 33))
    random = np.random.default_rng(seed)
    vectors = centres[random.integers(50, size=count)] + 1.5 * random.normal(size=(count, 33))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def build_scann(shards, queries, target, parts=1):
    spans = scann_parts.split_rows(shards.rows, parts)
    scann_parts.build_parts(shards, spans, range(parts))
    tunings = tune_scann(shards, spans, queries, target)
    return ScannSearch(shards.folder, {"scann": tunings, "rows": shards.rows, "scann_parts": parts})


@needs_scann
@pytest.mark.parametrize(
    ("target", "parts", "storage"), [(0.8, 1, "float32"), (0.95, 3, "float16")]
)
def test_scann_meets_its_target_on_new_queries_and_reports_its_recall(
    tmp_path, target, parts, storage
):
    vectors, queries = clustered(6001, 1), clustered(3000, 3)
    search = build_scann(
        store(tmp_path, vectors, storage=storage), clustered(4000, 2), target, parts
    )
    truth = np.argsort(-queries @ vectors.T)
    for k in (1, 10):
        found = search(queries, tuning := search.tuning_for(k))
        recall = np.mean(
            [len({*rows} & {*true[:k]}) / k for (rows, _), true in zip(found, truth, strict=True)]
        )
        # Builds differ, and recall on 3,000 queries has a standard error of up to 0.007.
        assert target - 0.015 <= recall < target + 0.12
        assert tuning["recall"] == pytest.approx(recall, abs=0.04)
        rows, scores = found[0]
        np.testing.assert_allclose(scores, vectors[rows] @ queries[0], atol=2e-3)


@needs_scann
def test_one_small_leaf_gives_fewer_hits_and_never_filler(tmp_path):
    vectors = clustered(2000, 1)
    search = build_scann(store(tmp_path, vectors), vectors[:50], 0.5)
    found = search(vectors[:40], {"k": 1000, "leaves": 1, "reorder": 1000})
    for query, (rows, scores) in zip(vectors, found, strict=False):
        assert 0 < len(rows) == len(set(rows)) < 1000
        np.testing.assert_allclose(scores, vectors[rows] @ query, atol=1e-5)
    # A vector need not lie in its own query's first leaf, so look for row 0 in several.
    ((rows, _),) = search(vectors[:1], {"k": 2000, "leaves": 30, "reorder": 2000})
    assert rows[0] == 0 and len(rows) == len(set(rows)) < 2000


@pytest.mark.parametrize(
    ("leaves", "reorder", "most_leaves", "most_reordered"),
    [(100, 1, 110, 1700), (1, 3000, 45, 3400), (1200, 1, 1300, 20_000)],
)
def test_tuning_spends_on_what_recall_needs(
    tmp_path, monkeypatch, leaves, reorder, most_leaves, most_reordered
):
    def recalls(folder, spans, efforts, queries, truth):
        return [
            np.full(2, e["leaves"] >= leaves and e["reorder"] >= reorder, float) for e in efforts
        ]

    monkeypatch.setattr(scann_tuning, "_recalls", recalls)
    shards = store(tmp_path, clustered(200, 1))
    for tuning in tune_scann(shards, [range(16_000_000)], clustered(4, 2), 0.95):
        assert tuning["recall"] == 1
        assert tuning["leaves"] <= most_leaves and tuning["reorder"] <= most_reordered
