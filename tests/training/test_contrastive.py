import dataclasses

import jax
import numpy as np
import pytest
import torch

from criticr_jax.data.passages import Passage
from criticr_jax.models.dropout import create_dropout, fold_in
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.runtime import Compute
from criticr_jax.models.settings import ModelSettings
from criticr_jax.training import batches
from criticr_jax.training.examples import index_pairs, oversample, split_by_question
from tests import tiny
from tests.training.gradients import assert_same, oracle_gradients, our_gradients, packed, to_pairs

PAIRS = to_pairs(tiny.pair_rows(21))


@pytest.fixture(scope="module")
def embedder(model):
    return Embedder(ModelSettings(model=model))


@pytest.mark.parametrize(
    "settings", [{}, {"matryoshka": [8, 32], "hard_negative_scale": 1.1, "temperature": 0.1}]
)
def test_loss_and_gradients_equal_pytorch_with_uneven_negatives(model, settings):
    expected = oracle_gradients(tiny.reference(model), PAIRS, **settings)
    assert_same(our_gradients(model, PAIRS, **settings), expected)


def test_distilbert_with_a_dense_head_equals_pytorch(tmp_path):
    model = tiny.write_embedder(tmp_path, kind="DistilBertModel", dense=[(16, torch.nn.Tanh())])
    assert_same(our_gradients(model, PAIRS), oracle_gradients(tiny.reference(model), PAIRS))


def test_bfloat16_gradients_are_near_pytorchs(model):
    actual = our_gradients(model, PAIRS, precision="bfloat16", chunk=256, temperature=0.2)
    assert all(gradient.dtype == np.float32 for gradient in actual[1].values())
    assert_same(actual, oracle_gradients(tiny.reference(model), PAIRS, temperature=0.2), 0.03)


def test_a_short_last_batch_with_empty_texts_equals_pytorch_on_8_devices(model):
    # Five texts leave three devices with nothing but padding.
    last = to_pairs(
        [{"query": "", "pos": ["w1"], "neg": []}, {"query": "w2", "pos": [""], "neg": ["w3"]}]
    )
    actual = our_gradients(model, PAIRS[:8] + last, size=8, devices=8)
    assert_same(actual, oracle_gradients(tiny.reference(model), last))


@pytest.fixture(scope="module")
def with_dropout(model):
    one = our_gradients(model, PAIRS, seed=5)
    assert abs(our_gradients(model, PAIRS, seed=6)[0] - one[0]) > 1e-3
    return one


@pytest.mark.parametrize(
    "layout",
    [
        {"devices": 8},
        {"devices": 8, "parts": 8},
        {"devices": 2, "chunk": 200},
        {"devices": 6, "parts": 2, "chunk": 64, "remat": True},
    ],
    ids=str,
)
def test_no_layout_changes_the_loss_or_gradients_with_dropout(model, with_dropout, layout):
    assert_same(our_gradients(model, PAIRS, seed=5, **layout), with_dropout)


def test_dropout_drops_its_share_independently():
    keys = fold_in(np.uint32(0), np.arange(2000))
    first, second = (
        np.asarray(create_dropout(0.1, keys, site)(np.ones((2000, 256), np.float32)))
        for site in (0, 1)
    )
    assert np.mean(first == 0) == pytest.approx(0.1, abs=0.002)
    assert first.mean() == pytest.approx(1, abs=0.003)
    for left, right in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.corrcoef(left.ravel(), right.ravel())[0, 1]) < 0.01


def test_known_positives_never_count_against_their_query(model):
    pairs = to_pairs(
        [
            {"query": "w1", "pos": ["w10"], "neg": ["w11", "w13"]},
            {"query": "w1", "pos": ["w11"], "neg": ["w10"]},
            {"query": "w2", "pos": ["w10"], "neg": ["w11"]},
            {"query": "w3", "pos": ["w12"], "neg": []},
        ]
    )
    assert_same(our_gradients(model, pairs), oracle_gradients(tiny.reference(model), pairs))


def test_a_passage_is_known_by_its_id_under_any_spelling(embedder):
    pairs = [
        dataclasses.replace(PAIRS[0], positive=Passage("a", "w1"), negatives=(Passage("a", "w2"),)),
        dataclasses.replace(PAIRS[1], positive=Passage("a", "w2")),
        PAIRS[2],
    ]
    batch = packed(embedder, pairs, [np.arange(3)])[1][0]
    assert batch.competes.tolist() == [[1, 0, 1], [0, 1, 1], [1, 1, 1]]
    assert batch.is_negative.sum(1).tolist() == [0, 1, 2]


def test_validation_is_split_by_question_and_only_natural_pairs_are_repeated(embedder):
    questions = [f"q{row // 3}" for row in range(600)]
    training, validation = split_by_question(questions, 0.05, seed=1)
    assert len(validation) == 30 and sorted([*training, *validation]) == list(range(600))
    assert not {questions[row] for row in training} & {questions[row] for row in validation}
    assert len(split_by_question(list(map(str, range(50_000))), 0.05, seed=1)[1]) == 2000
    examples = index_pairs(list(enumerate(PAIRS)), embedder)
    assert oversample(examples, np.array([0, 1]), 4).tolist() == [0, 1, 1, 1, 1]
    assert oversample(examples, np.array([1, 2]), 4).tolist() == [1, 2]


def test_epochs_are_reshuffled_whole_batches_of_one_tight_shape(embedder):
    pairs = to_pairs(tiny.pair_rows(500))
    examples = index_pairs(list(enumerate(pairs)), embedder)
    schedule = batches.shuffled_batches(examples, np.arange(500), 64, epochs=3, seed=0)
    epochs = np.reshape(schedule, (3, 7 * 64))
    assert all(len(set(epoch)) == 448 for epoch in epochs) and (epochs[0] != epochs[1]).any()
    # Two pairs meet about as often as chance has it: no batch comes round again.
    assert max(len({*a} & {*b}) for a in schedule[:7] for b in schedule[7:]) < 20
    streams = [batch.streams for batch in packed(embedder, pairs, schedule)[1]]
    assert len({(s.token_ids.shape, *(b.places.shape for b in s.bands)) for s in streams}) == 1
    assert np.mean([(stream.token_ids > 0).mean() for stream in streams]) > 0.95


def test_the_accelerators_code_path_is_near_pytorch(model, monkeypatch):
    """Unrolled layers and bfloat16 activations, with XLA standing in for cuDNN's kernel."""
    kernel, calls = jax.nn.dot_product_attention, []

    def stand_in(*inputs, implementation, **lengths):
        calls.append((implementation, inputs[0].dtype.name))
        return kernel(*(part.astype("float32") for part in inputs), **lengths).astype("bfloat16")

    monkeypatch.setattr(
        "criticr_jax.models.embedder.select_compute", lambda *_: Compute("gpu", True)
    )
    monkeypatch.setattr("criticr_jax.models.attention.has_native_bfloat16", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    actual = our_gradients(model, PAIRS, temperature=0.2)
    assert_same(actual, oracle_gradients(tiny.reference(model), PAIRS, temperature=0.2), 0.08)
    assert set(calls) == {("cudnn", "bfloat16")}
