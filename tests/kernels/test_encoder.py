"""The one encoder on the kernels, against the XLA path, in every layout of a training step."""

import collections
import functools

import numpy as np
import pytest

from criticr_jax.models import embedder, pair_models, shapes
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.inference import TRITON_TOKEN_BUDGETS
from criticr_jax.models.runtime import Compute
from criticr_jax.models.settings import ComputeSettings, ModelSettings
from tests import tiny
from tests.kernels.interpreter import use_interpreter
from tests.training.gradients import assert_same, our_gradients, to_pairs

PAIRS = to_pairs(
    [
        {"query": "w1 w2", "pos": [tiny.texts(1, 20)[0]], "neg": ["w5 w6 w7"]},
        {"query": "w3", "pos": [" ".join(tiny.WORDS[:40])], "neg": [""]},
    ]
)
# One head keeps the interpreter quick.
WRITERS = {
    "bert": functools.partial(tiny.write_embedder, num_attention_heads=1),
    "stella": functools.partial(tiny.write_stella, num_attention_heads=1),
    "qwen3": functools.partial(tiny.write_qwen3, num_attention_heads=2, num_key_value_heads=1),
}


def select_interpreted_kernels(monkeypatch):
    compute = Compute("gpu", bfloat16=False, triton=True)
    for module in (embedder, pair_models):
        monkeypatch.setattr(module, "select_compute", lambda *_: compute)
    return use_interpreter(monkeypatch)


@pytest.mark.parametrize(
    ("architecture", "layout", "forward_passes"),
    [
        ("bert", {}, 1),
        ("bert", {"devices": 2, "parts": 2}, 1),
        ("stella", {"devices": 2}, 1),
        ("stella", {"chunk": 64}, 2),
        ("qwen3", {}, 1),
        ("qwen3", {"remat": True}, 2),
    ],
    ids=str,
)
def test_loss_and_gradients_with_dropout_equal_xla(
    tmp_path, monkeypatch, architecture, layout, forward_passes
):
    model = WRITERS[architecture](tmp_path)
    expected = our_gradients(model, PAIRS, seed=5, temperature=0.2)
    executed = select_interpreted_kernels(monkeypatch)
    assert_same(our_gradients(model, PAIRS, seed=5, temperature=0.2, **layout), expected)
    counts = collections.Counter(executed)
    for operation in ("attention", "mlp"):
        backward_count = counts[f"_{operation}_backward_kernel"]
        assert counts[f"_{operation}_forward_kernel"] == forward_passes * backward_count > 0


@pytest.mark.parametrize("pooling", ["cls", "max", "weightedmean", "lasttoken"])
def test_vectors_equal_sentence_transformers(tmp_path, monkeypatch, pooling):
    options = {"pooling": pooling, "include_prompt": False, "prompts": {"query": "query: "}}
    model, texts = WRITERS["bert"](tmp_path, num_hidden_layers=1, **options), tiny.texts(14, 9)
    select_interpreted_kernels(monkeypatch)
    monkeypatch.setattr("criticr_jax.models.inference.TRITON_TOKEN_BUDGETS", (64,))
    actual = Embedder(ModelSettings(model=model)).embed(texts, "query")
    np.testing.assert_allclose(actual, tiny.reference(model).encode_query(texts), atol=1e-5)


@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "BertForQuestionAnswering"])
def test_pair_models_equal_xla(tmp_path, monkeypatch, kind):
    is_reader = kind.endswith("Answering")
    sizes = {"num_attention_heads": 1, "num_hidden_layers": 1, "num_labels": 1 + is_reader}
    model, pairs = (
        str(tiny.write_transformer(tmp_path, kind, **sizes)),
        [*zip(tiny.texts(4, 5), tiny.texts(4, 20, 1), strict=True)],
    )

    def run_model():
        if is_reader:
            return pair_models.Reader(model, ComputeSettings()).read(pairs)
        return pair_models.CrossEncoder(model, ComputeSettings()).score(pairs)

    expected = run_model()
    select_interpreted_kernels(monkeypatch)
    monkeypatch.setattr("criticr_jax.models.inference.TRITON_TOKEN_BUDGETS", (96,))
    assert run_model() == [pytest.approx(result, abs=1e-4) for result in expected]


def test_streams_without_bands_hold_every_text_once_in_few_shapes():
    random, seen_shapes = np.random.default_rng(0), set()
    for _ in range(200):
        lengths = random.integers(0, random.choice([3, 40, 512, 40_000]), random.integers(1, 3000))
        streams = list(shapes.split_without_bands(lengths, TRITON_TOKEN_BUDGETS))
        assert np.concatenate([texts for texts, _ in streams]).tolist() == [*range(len(lengths))]
        for texts, shape in streams:
            assert 0 < len(texts) <= shape.rows and lengths[texts].sum() <= shape.tokens
            seen_shapes.add(shape)
    assert sorted(shape.tokens for shape in seen_shapes) == [*TRITON_TOKEN_BUDGETS, 32768, 65536]
