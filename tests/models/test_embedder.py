import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from criticr_jax import CriticrError
from criticr_jax.models import inference
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.settings import ModelSettings
from criticr_jax.models.shapes import inference_shapes, split_for_inference
from tests import processes, tiny

TEXTS = ["", "W1 unknown, w2", *tiny.texts(30, longest=70)]
PROMPTS = {"query": "query: ", "document": "passage: w9 "}


def load(folder, precision="float32", **settings):
    return Embedder(ModelSettings(model=folder, precision=precision, **settings))


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "DistilBertModel", "pooling": "cls"},
        {"pooling": "max", "hidden_act": "relu", "layer_norm_eps": 0.01},
        {"pooling": "lasttoken", "hidden_act": "gelu_new"},
        {"pooling": "weightedmean", "include_prompt": False},
        {
            "pooling": "mean_sqrt_len_tokens",
            "dense": [(20, torch.nn.Tanh()), (20, torch.nn.Identity())],
        },
    ],
    ids=lambda options: options.get("pooling", "mean"),
)
def test_vectors_equal_sentence_transformers(tmp_path, options):
    folder = tiny.write_embedder(tmp_path, prompts=PROMPTS, **options)
    embedder, reference = load(folder), tiny.reference(folder)
    np.testing.assert_allclose(
        embedder.embed(TEXTS, "query"), reference.encode_query(TEXTS), atol=1e-5
    )
    np.testing.assert_allclose(
        embedder.embed(TEXTS, "passage"), reference.encode_document(TEXTS), atol=1e-5
    )


def test_bfloat16_vectors_are_close_but_not_the_float32_ones(model):
    actual = load(model, "bfloat16").embed(TEXTS, "passage")
    assert actual.dtype == np.float32
    assert 1e-5 < abs(actual - tiny.reference(model).encode(TEXTS)).max() < 1e-2


def test_a_text_has_one_vector_alone_and_in_any_batch(model):
    embedder, texts = load(model), tiny.texts(400, longest=60)
    together = embedder.embed(texts, "passage")
    np.testing.assert_allclose(embedder.embed(texts[::-1], "passage")[::-1], together, atol=1e-6)
    for row in range(0, 400, 57):
        np.testing.assert_allclose(
            embedder.embed([texts[row]], "passage")[0], together[row], atol=1e-6
        )
    assert embedder.embed([], "query").shape == (0, 32)


def test_shapes_are_bounded_and_hold_every_text_once():
    random, shapes = np.random.default_rng(0), set()
    for _ in range(300):
        lengths = random.integers(2, random.integers(3, 513), size=random.integers(1, 400))
        batches = list(split_for_inference(lengths, inference.CPU_TOKEN_BUDGETS))
        assert sorted(np.concatenate([texts for texts, _ in batches])) == list(range(len(lengths)))
        for texts, shape in batches:
            ((rows, width),) = shape.bands
            assert len(texts) <= rows and lengths[texts].max() <= width
            assert lengths[texts].sum() <= shape.tokens
            shapes.add(shape)
    assert len(shapes) <= 9 * len(inference.CPU_TOKEN_BUDGETS) + 3
    assert shapes <= inference_shapes(512, inference.CPU_TOKEN_BUDGETS)


def test_queries_of_many_lengths_compile_few_programs(model):
    embedder, forward = load(model), inference._compiled_forward()
    before = forward._cache_size()
    for length in range(1, 46):
        embedder.embed(["w1 " * length], "query")
    assert forward._cache_size() - before <= 3


def test_the_declared_limit_beats_one_stored_in_the_tokenizer(copy):
    truncation = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    tiny.edit_json(copy / "tokenizer.json", truncation=truncation)
    texts = ["w3 " * 100, "w3 " * 46, "w4"]
    tokens = load(copy).tokenize(texts, "passage")
    expected = tiny.reference(copy).tokenizer(texts, truncation=True, max_length=48).input_ids
    assert tokens.ids.tolist() == [token for ids in expected for token in ids]
    assert (tokens.lengths.tolist(), tokens.truncated) == ([48, 48, 3], 1)


def test_a_plain_folder_needs_its_pooling_named(tmp_path):
    folder = tiny.write_transformer(tmp_path, "BertForMaskedLM")
    with pytest.raises(CriticrError, match=r"does not say how it pools.*--pooling"):
        load(folder)
    expected = tiny.reference(folder).encode(TEXTS, normalize_embeddings=True)
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(tiny.VOCABULARY))
    np.testing.assert_allclose(
        load(folder, pooling="mean").embed(TEXTS, "query"), expected, atol=1e-5
    )


def test_a_dot_product_model_keeps_its_vectors_lengths(copy):
    (copy / "modules.json").write_text(
        json.dumps(json.loads((copy / "modules.json").read_text())[:2])
    )
    tiny.edit_json(copy / "config_sentence_transformers.json", similarity_fn_name="dot")
    np.testing.assert_allclose(
        load(copy).embed(TEXTS, "query"), tiny.reference(copy).encode(TEXTS), atol=1e-5
    )


def edit_weights(folder, change):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    safetensors.torch.save_file(change(tensors), folder / "model.safetensors")


def test_bfloat16_files_and_old_norm_names_are_read(model, copy):
    edit_weights(
        copy, lambda t: {n.replace("Norm.weight", "Norm.gamma"): v.bfloat16() for n, v in t.items()}
    )
    np.testing.assert_allclose(
        load(copy).embed(TEXTS, "query"), load(model).embed(TEXTS, "query"), atol=0.02
    )


def add_module(folder, kind):
    modules = [*json.loads((folder / "modules.json").read_text()), {"path": "x", "type": kind}]
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: tiny.edit_json(f / "config.json", model_type="mpnet"),
            "'mpnet'.*bert, distilbert",
        ),
        (lambda f: tiny.edit_json(f / "config.json", hidden_act="mish"), "'mish' is not supported"),
        (lambda f: add_module(f, "sentence_transformers.models.LSTM"), "LSTM is not supported"),
        (
            lambda f: add_module(f, "sentence_transformers.models.Dense"),
            "the order .* is not supported",
        ),
        (
            lambda f: edit_weights(f, lambda t: t | {"adapter": torch.ones(1)}),
            "leftover weights: adapter",
        ),
        (
            lambda f: tiny.edit_json(f / "config.json", num_hidden_layers=3),
            "lacks weights: encoder.layer.2",
        ),
        (
            lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
            "pytorch_model.bin cannot be read",
        ),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "model.safetensors is damaged"),
        (
            lambda f: tiny.edit_json(f / "1_Pooling/config.json", pooling_mode=["cls", "max"]),
            "cls, max",
        ),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (
            lambda f: tiny.edit_json(f / "config.json", intermediate_size=64),
            r"misshapen weights: encoder.layer.0.intermediate.dense.bias \(48,\) for \(64,\)",
        ),
        (
            lambda f: edit_weights(f, lambda t: {n: v.to(torch.int8) for n, v in t.items()}),
            "word_embeddings.weight as int8",
        ),
        (
            lambda f: tiny.edit_json(
                f / "sentence_bert_config.json", modality_config={"message": {}}
            ),
            "through a chat template",
        ),
        (shutil.rmtree, "is not a folder"),
    ],
    ids=range(14),
)
def test_what_cannot_be_run_is_refused_by_name(copy, damage, message):
    damage(copy)
    with pytest.raises(CriticrError, match=message):
        load(copy)


@pytest.mark.hub
def test_a_cached_model_needs_no_network(monkeypatch):
    code = """if True:
        from criticr_jax.models.embedder import Embedder, ModelSettings
        print(Embedder(ModelSettings(model="sentence-transformers/all-MiniLM-L6-v2")).dimensions)"""
    assert processes.python(code) == "384\n"
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{processes.free_port()}")
    assert processes.python(code) == "384\n"


def test_compile_cache_is_shared_by_processes_of_one_python_version(model, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = """if True:
        import sys, jax.monitoring
        from criticr_jax.models.embedder import Embedder, ModelSettings
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        Embedder(ModelSettings(model=sys.argv[1])).embed(["w1"], "query")
        print(events.count("/jax/compilation_cache/cache_hits"))"""
    assert [processes.python(code, model) for _ in range(2)] == ["0\n", "1\n"]
    as_other_python = "import sys; sys.implementation.cache_tag = 'cpython-399'\n"
    # Imported first, since the tag also names bytecode files.
    imports = "import criticr_jax.models.embedder; import sys; sys.dont_write_bytecode = True\n"
    assert processes.python(imports + as_other_python + code, model) == "0\n"
