"""Run with `pytest -m gpu`. These need no network."""

import jax
import numpy as np
import pytest

import criticr_jax
from criticr_jax.models import attention
from criticr_jax.models.dropout import fold_in
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.runtime import choose_compute
from criticr_jax.models.settings import ModelSettings
from criticr_jax.retrieval.exact import ExactSearch
from criticr_jax.retrieval.shards import VectorShards
from criticr_jax.training import update
from criticr_jax.training.curves import CURVES, read_curves
from tests import tiny
from tests.models import oracle
from tests.training.gradients import assert_same, oracle_gradients, our_gradients, to_pairs

pytestmark = pytest.mark.gpu


ARCHITECTURES = {
    "bert": tiny.write_embedder,
    "stella": tiny.write_stella,
    "qwen3": tiny.write_qwen3,
}
on_each_path = pytest.mark.parametrize(
    ("precision", "kernels"), [("float32", "xla"), ("bfloat16", "xla"), ("bfloat16", "triton")]
)


@pytest.fixture(autouse=True)
def on_cudnn():
    assert jax.default_backend() == "gpu"
    assert attention.uses_cudnn(choose_compute("auto"), head_width=8)


@on_each_path
def test_vectors_equal_sentence_transformers(model, precision, kernels):
    texts = ["", *tiny.texts(700, longest=70)]
    actual = oracle.load(model, precision, kernels=kernels).embed(texts, "passage")
    min_cosine = 0.999999 if precision == "float32" else 0.9995
    assert (actual * tiny.reference(model).encode(texts)).sum(1).min() > min_cosine


@pytest.mark.parametrize("kernels", ["xla", "triton"])
def test_fused_and_plain_attention_agree_on_gradients_with_unused_rows(model, monkeypatch, kernels):
    rows = tiny.pair_rows(45)
    rows[-1]["pos"] = [""]
    options = {"size": 32, "precision": "bfloat16", "seed": 1, "temperature": 0.2}
    fused = our_gradients(model, to_pairs(rows), kernels=kernels, **options)
    monkeypatch.setattr(attention, "uses_cudnn", lambda *_: False)
    plain = our_gradients(model, to_pairs(rows), kernels="xla", **options)
    assert_same(fused, plain, tolerance=0.06)


@on_each_path
@pytest.mark.parametrize("layout", [{}, {"chunk": 256}, {"remat": True}], ids=str)
def test_gradients_equal_pytorch(model, precision, kernels, layout):
    pairs = to_pairs(tiny.pair_rows(24))
    actual = our_gradients(
        model, pairs, precision=precision, kernels=kernels, temperature=0.2, **layout
    )
    expected = oracle_gradients(tiny.reference(model), pairs, temperature=0.2)
    assert_same(actual, expected, tolerance=1e-4 if precision == "float32" else 0.08)


@on_each_path
@pytest.mark.parametrize("architecture", ["stella", "qwen3"])
def test_gte_and_qwen3_equal_pytorch(tmp_path, architecture, precision, kernels):
    min_cosine, tolerance = (0.999999, 1e-4) if precision == "float32" else (0.999, 0.08)
    folder, texts = ARCHITECTURES[architecture](tmp_path / "model"), ["", *tiny.texts(700, 70)]
    embedder = oracle.load(folder, precision, kernels=kernels)
    actual = embedder.embed(texts, "passage")
    assert (actual * oracle.vectors(folder, texts)).sum(1).min() > min_cosine
    assert oracle.gradient_error(embedder, tmp_path / "gradients") < tolerance


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernels_pass_their_check_and_are_selected(tmp_path, monkeypatch, architecture):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = ARCHITECTURES[architecture](tmp_path / "model")
    checks = criticr_jax.doctor(model=model, kernels="auto")["checks"]
    assert [c["status"] for c in checks if c["check"] == "Triton kernels"] == ["ok"], checks
    assert Embedder(ModelSettings(model=model, kernels="auto")).model.encoder.compute.triton


@pytest.mark.parametrize("architecture", ["bert", "stella"])
def test_the_loss_curve_over_200_steps_matches_the_xla_paths(tmp_path, monkeypatch, architecture):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    model = ARCHITECTURES[architecture](tmp_path / "model", **sizes)
    # A query is the start of its passage, so there is something to learn.
    rows = [
        {"query": " ".join(text.split()[:8]), "pos": [text], "neg": []} for text in tiny.texts(6400)
    ]
    options = {"pairs": tiny.write_lines(tmp_path / "pairs.jsonl", rows), "validation_fraction": 0}

    def train_with(kernels, name):
        options["precision"] = "bfloat16" if kernels == "triton" else "float32"
        out = tmp_path / name
        criticr_jax.train(
            model=model, out=out, epochs=1, learning_rate=1e-3, kernels=kernels, **options
        )
        return np.array(read_curves(out / CURVES)["train/loss"])[:, 1]

    actual, expected = train_with("triton", "actual"), train_with("xla", "expected")
    # The control has the same batches, with other dropout masks.
    monkeypatch.setattr(update, "fold_in", lambda keys, counter: fold_in(keys, counter + 1))
    control = train_with("xla", "control")
    error, control_error = (abs(curve - expected).mean() for curve in (actual, control))
    print(f"Loss {expected[0]:.3f} to {expected[-1]:.3f}. Errors: {error:.4f}, {control_error:.4f}")
    assert len(expected) == 200 and expected[-10:].mean() < 0.7 * expected[:10].mean()
    assert 0 < error < control_error / 5


def test_training_runs_on_cudnn_with_full_size_heads(tmp_path):
    model = tiny.write_embedder(tmp_path / "model", hidden_size=128, num_attention_heads=2)
    rows = [{"query": text[:20], "pos": [text], "neg": []} for text in tiny.texts(640)]
    pairs = tiny.write_lines(tmp_path / "pairs.jsonl", rows)
    options = {"epochs": 1, "learning_rate": 1e-3, "validation_fraction": 0, "kernels": "xla"}
    criticr_jax.train(model=model, pairs=pairs, out=tmp_path / "run", **options)
    losses = np.array(read_curves(tmp_path / "run" / CURVES)["train/loss"])[:, 1]
    assert losses[-3:].mean() < losses[:3].mean()


@pytest.mark.parametrize(("storage", "unit"), [("float32", 4099), ("float16", 682)])
def test_exact_search_scores_in_float32_and_breaks_ties_by_row(tmp_path, storage, unit):
    random = np.random.default_rng(0)
    # Sums of these are exact in float32, but not in TensorFloat-32.
    distinct = (random.integers(-3, 4, (50, 16)) * unit).astype(np.float32)
    vectors, queries = distinct[random.integers(50, size=70_000)], distinct[:20] / unit
    shards = VectorShards(
        folder=tmp_path, rows=70_000, dimensions=16, shard_rows=70_000, storage=storage
    )
    shards.write(range(70_000), vectors)
    for query, (rows, scores) in zip(queries, ExactSearch(shards)(queries, 10), strict=True):
        np.testing.assert_array_equal(rows, np.argsort(-vectors @ query, kind="stable")[:10])
        np.testing.assert_array_equal(scores, vectors[rows] @ query)


def test_train_export_index_and_search(model, corpus, passages, tmp_path):
    pairs = tiny.write_lines(tmp_path / "pairs.jsonl", tiny.pair_rows(200))
    options = {"epochs": 2, "batch_size": 32, "kernels": "auto"}
    criticr_jax.train(model=model, pairs=pairs, out=tmp_path / "run", **options)
    criticr_jax.export(checkpoint=tmp_path / "run", out=tmp_path / "model")
    criticr_jax.index(
        model=tmp_path / "model", corpus=corpus, out=tmp_path / "index", kernels="auto"
    )
    assert criticr_jax.search(index=tmp_path / "index", query=passages[7], k=1)[0][0]["id"] == "p7"
