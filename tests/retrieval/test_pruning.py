import jax
import numpy as np
import pytest

from criticr_jax.retrieval import pruning
from criticr_jax.retrieval.exact import ExactSearch
from tests.retrieval.test_search import store

WIDTH = 24


def decaying(count, seed, mean=0.0):
    """Most of the variance lies in a few directions, as with an embedder's vectors."""
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, WIDTH))).Q
    spread = np.random.default_rng(seed).normal(size=(count, WIDTH)) * 0.75 ** np.arange(WIDTH)
    return (spread @ turn + mean).astype(np.float32), turn.astype(np.float32)


def assert_exact(found, vectors, queries, k):
    assert len(found) == len(queries)
    wide = vectors.astype(np.float64)
    for query, (rows, scores) in zip(queries, found, strict=True):
        true = wide @ query
        np.testing.assert_allclose(scores, -np.sort(-true)[:k], rtol=2e-6, atol=2e-6)
        np.testing.assert_allclose(true[rows], scores, rtol=2e-6, atol=2e-6)
        assert len(set(rows)) == k


@pytest.fixture
def without_scans(monkeypatch):
    monkeypatch.setattr(ExactSearch, "_scan", None)


@pytest.mark.parametrize(
    ("rows", "storage", "mean", "count", "k"),
    [
        (70_001, "float32", 0, 300, 10),
        (70_001, "float16", 0, 70, 1),
        (20_000, "float32", 0, 1, 40),
        # Every score is negative, so the padding's zeros would win.
        (70_001, "float32", 2, 17, 3),
    ],
)
def test_pruning_loses_no_hit(tmp_path, without_scans, rows, storage, mean, count, k):
    vectors, queries = decaying(rows, 1, mean)[0].astype(storage), decaying(count, 2, -mean)[0]
    search = ExactSearch(store(tmp_path, vectors, 50_000, storage))
    search.warm_up()
    assert_exact(search(queries, k), vectors, queries, k)


def test_a_hit_outside_the_sketch_is_found_and_its_copies_rank_in_order(tmp_path, without_scans):
    vectors, turn = decaying(70_000, 1)
    copies = [20_000, 50_000, 69_990, 69_999]
    # The least direction is in no sketch, and a rounded bound has nothing to spare along it.
    vectors[copies], vectors[[5, 3000, 6000]] = 0.5 * turn[-1], 0.4999 * turn[-1]
    search = ExactSearch(store(tmp_path, vectors, 50_000))
    search.warm_up()
    ((rows, scores),) = search(turn[-1:], 3)
    assert rows.tolist() == copies[:3] and scores.tolist() == [pytest.approx(0.5)] * 3


def test_vectors_that_no_bound_separates_are_scanned(tmp_path, monkeypatch):
    vectors, queries = np.split(np.random.default_rng(0).normal(size=(40_016, 128)), [40_000])
    vectors, queries = vectors.astype(np.float32), queries.astype(np.float32)
    search = ExactSearch(store(tmp_path, vectors, 50_000))
    search.warm_up()
    assert pruning.can_pay(len(vectors), 16, 5) and search._sketched()(queries, 16, 5) is None
    assert_exact(search(queries, 5), vectors, queries, 5)
    # The failure is remembered.
    monkeypatch.setattr(pruning.PrunedSearch, "__call__", None)
    assert_exact(search(queries, 5), vectors, queries, 5)


def test_a_few_searches_make_no_sketches(tmp_path):
    search = ExactSearch(store(tmp_path, decaying(20_000, 1)[0], 50_000))
    search(decaying(256, 2)[0], 1)
    assert search._pruned is None
    search(decaying(1, 2)[0], 1)
    assert search._pruned is not None


def test_no_search_compiles_after_warming_up(tmp_path, caplog):
    search = ExactSearch(store(tmp_path, decaying(70_000, 1)[0], 50_000))
    search.warm_up()
    with jax.log_compiles():
        for count, k in ((1, 1), (2, 128), (40, 17), (200, 3), (300, 60)):
            search(decaying(count, 2)[0], k)
        assert "Compiling" not in caplog.text
        search(decaying(1, 2)[0], 2000)
    assert "Compiling" in caplog.text
