import json
import re
import typing

import numpy as np
import pytest
import safetensors.numpy
import torch

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.data.folders import Folder
from criticr_jax.models import saving
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.settings import ModelSettings, Pooling
from criticr_jax.models.weights import write_tensors
from criticr_jax.training import exporting
from tests import processes, tiny

REAL_TEXTS = [
    "",
    "Who wrote “Emma”?",
    "Zürich\nZürich (German: [ˈtsyːrɪç]) is the largest city in Switzerland; 東京 is larger.",  # noqa: RUF001
    "The Analytical Engine\n" + "Babbage kept on changing its design until 1871. " * 80,
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained from a model with CLS pooling, a square Dense kernel and prompts."""
    folder = tmp_path_factory.mktemp("export")
    dense = [(32, torch.nn.Tanh()), (12, torch.nn.Identity())]
    model = tiny.write_embedder(folder, pooling="cls", dense=dense, prompts={"query": "query: "})
    pairs = tiny.write_lines(folder / "pairs.jsonl", tiny.pair_rows(16))
    settings = {"epochs": 2, "learning_rate": 1e-3, "passage_prompt": "passage: ", "max_length": 20}
    criticr_jax.train(model=model, pairs=pairs, out=folder / "run", **settings)
    return folder / "run"


def least_cosine(model, texts, **settings):
    ours = Embedder(ModelSettings(model=model, precision="float32", **settings))
    theirs, prompts = tiny.reference(model), settings.get
    sides = [
        (ours.embed(texts, "query"), theirs.encode_query(texts, prompt=prompts("query_prompt"))),
        (
            ours.embed(texts, "passage"),
            theirs.encode_document(texts, prompt=prompts("passage_prompt")),
        ),
    ]
    return min((actual * expected).sum(1).min() for actual, expected in sides)


def assert_the_cards_code_agrees(model, card=None):
    ours = Embedder(ModelSettings(model=model, precision="float32"))
    for code in re.findall(r"```python\n(.*?)```", card or (model / "README.md").read_text(), re.S):
        exec(code.replace("path/to/this/folder", str(model)), names := {})
    texts = ["a query", *tiny.texts(3, longest=90)]
    theirs = [names["embed"](text, ours.description.query_prompt) for text in texts]
    np.testing.assert_allclose(theirs, ours.embed(texts, "query"), atol=1e-5)
    (passage,) = ours.embed(["a passage"], "passage")
    np.testing.assert_allclose(names["passage"], passage, atol=1e-5)
    np.testing.assert_allclose(names["query"], theirs[0], atol=1e-6)


@pytest.mark.parametrize("pooling", typing.get_args(Pooling))
def test_the_cards_code_pools_as_we_do_with_the_prompt_left_out(tmp_path, pooling):
    options = {"pooling": pooling, "include_prompt": False, "prompts": {"query": "query: "}}
    embedder = Embedder(ModelSettings(model=tiny.write_embedder(tmp_path, **options)))
    saving.save_embedder(embedder, out := tmp_path / "out")
    card = exporting.model_card(embedder, Folder(out, "training", {}, {}), 1, 1.0)
    assert_the_cards_code_agrees(out, card)


def test_sentence_transformers_loads_the_export_in_the_older_layout(run, tmp_path):
    assert criticr_jax.export(checkpoint=run, out=tmp_path)["dimensions"] == 12
    assert least_cosine(tmp_path, tiny.texts(20)) > 0.999999
    reference, base = tiny.reference(tmp_path), tiny.reference(run / "base")
    assert reference.prompts == {"query": "query: ", "document": "passage: "}
    assert reference.max_seq_length == 20
    assert not torch.equal(reference[2].linear.weight, base[2].linear.weight)
    assert json.loads((tmp_path / "1_Pooling/config.json").read_text())["pooling_mode_cls_token"]
    assert [module["type"] for module in json.loads((tmp_path / "modules.json").read_text())] == [
        f"sentence_transformers.models.{kind}"
        for kind in ("Transformer", "Pooling", "Dense", "Dense", "Normalize")
    ]
    card = (tmp_path / "README.md").read_text()
    assert "| Pooling | cls |" in card and str(run.parent) not in card
    assert_the_cards_code_agrees(tmp_path)


@pytest.mark.parametrize("write", [tiny.write_stella, tiny.write_qwen3])
def test_stella_and_qwen3_are_trained_and_exported(tmp_path, write):
    model, out, texts = write(tmp_path / "model"), tmp_path / "out", tiny.texts(20)
    pairs = tiny.write_lines(tmp_path / "pairs.jsonl", tiny.pair_rows(16))
    criticr_jax.train(model=model, pairs=pairs, out=tmp_path / "run", epochs=2, learning_rate=1e-3)
    criticr_jax.export(checkpoint=tmp_path / "run", out=out)
    assert least_cosine(out, texts) > 0.999999
    before, after = (tiny.read_tensors(folder) for folder in (model, out))
    assert {n: t.shape for n, t in before.items()} == {n: t.shape for n, t in after.items()}
    for name, tensor in before.items():
        assert np.array_equal(tensor, after[name]) == ("pooler" in name), name
    assert {path.name for path in out.glob("*.py")} == {path.name for path in model.glob("*.py")}
    # Stella's card runs its makers' code.
    if write is tiny.write_qwen3:
        assert_the_cards_code_agrees(out)


def test_an_export_with_wrong_vectors_fails_and_leaves_no_model(run, tmp_path, monkeypatch):
    def save_wrongly(embedder, out, *rest, **options):
        saving.save_embedder(embedder, out, *rest, **options)
        tiny.edit_json(out / "1_Pooling/config.json", pooling_mode="mean")

    monkeypatch.setattr(exporting, "save_embedder", save_wrongly)
    with pytest.raises(CriticrError, match="vectors differ"):
        criticr_jax.export(checkpoint=run, out=tmp_path)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_transposed_square_tensor_is_written_as_it_reads(tmp_path):
    transposed = np.arange(9, dtype=np.float32).reshape(3, 3).T
    write_tensors(tmp_path, {"kernel": transposed})
    np.testing.assert_array_equal(
        safetensors.numpy.load_file(tmp_path / "model.safetensors")["kernel"], transposed
    )


def test_a_checkpoint_of_8_devices_exports_on_1_without_pytorch(run, tmp_path):
    code = """if True:
        import sys, criticr_jax, jax
        criticr_jax.export(checkpoint=sys.argv[1], out=sys.argv[2])
        print(jax.device_count(), {"torch", "transformers", "tensorflow"} & set(sys.modules))"""
    assert processes.python(code, run, tmp_path).strip() == "1 set()"


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "prompts"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", {}),
        ("intfloat/e5-small-v2", {"query_prompt": "query: ", "passage_prompt": "passage: "}),
    ],
)
def test_real_models_equal_sentence_transformers_before_and_after_training(tmp_path, name, prompts):
    assert least_cosine(name, REAL_TEXTS, **prompts) > 0.9999
    pairs = tiny.write_lines(tmp_path / "pairs.jsonl", tiny.pair_rows(4))
    flags = [
        part
        for setting, value in prompts.items()
        for part in ("--" + setting.replace("_", "-"), value)
    ]
    flags += ["--epochs", 1, "--learning-rate", 2e-5, "--temperature", 0.02]
    processes.criticr("train", "--model", name, "--pairs", pairs, "--out", tmp_path / "run", *flags)
    criticr_jax.export(checkpoint=tmp_path / "run", out=tmp_path / "model")
    assert least_cosine(tmp_path / "model", REAL_TEXTS) > 0.9999
    before, after = (
        tiny.reference(model).encode(REAL_TEXTS) for model in (name, tmp_path / "model")
    )
    assert 0.9 < (before * after).sum(1).min() < 0.99999
