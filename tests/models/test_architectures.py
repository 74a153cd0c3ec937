import json
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers

from criticr_jax import CriticrError
from criticr_jax.models import encoder
from criticr_jax.models.architectures import read_architecture
from criticr_jax.models.description import describe
from criticr_jax.models.packing import StreamShape, pack
from criticr_jax.models.runtime import Compute
from criticr_jax.models.saving import save_embedder
from criticr_jax.models.settings import ModelSettings
from tests import tiny
from tests.models.oracle import gradient_error, load, vectors

AWKWARD = ["", " ", " w1", "w1 ", "w1  w2\n\tw3 \n", "東京 Zürich ٣", "w1 <pad> w2", "w5 " * 700]
TEXTS = [*AWKWARD, *tiny.texts(12, longest=70)]


def assert_same_tokens(embedder, reference):
    tokens = embedder.tokenize(AWKWARD, "passage")
    expected = [reference.preprocess([text])["input_ids"][0].tolist() for text in AWKWARD]
    assert [ids.tolist() for ids in np.split(tokens.ids, tokens.starts[1:])] == expected
    assert tokens.truncated == 1


@pytest.mark.parametrize(
    ("name", "prompt"),
    [("stella", tiny.STELLA_PROMPT), ("qwen3", tiny.QWEN3_PROMPT), ("roberta", "")],
    ids=["stella", "qwen3", "roberta"],
)
def test_vectors_equal_pytorch_alone_in_a_batch_and_after_saving(request, tmp_path, name, prompt):
    folder = request.getfixturevalue(name)
    embedder, expected = load(folder), vectors(folder, TEXTS, prompt)
    assert_same_tokens(embedder, tiny.reference(folder))
    np.testing.assert_allclose(embedder.embed(TEXTS, "query"), expected, atol=1e-5)
    for row in (0, 7, 9):
        np.testing.assert_allclose(
            embedder.embed([TEXTS[row]], "query")[0], expected[row], atol=1e-5
        )
    save_embedder(embedder, tmp_path)
    np.testing.assert_allclose(tiny.reference(tmp_path).encode_query(TEXTS), expected, atol=1e-6)
    np.testing.assert_equal(tiny.read_tensors(tmp_path), tiny.read_tensors(folder))


@pytest.mark.parametrize(
    ("name", "remat"), [("stella", False), ("qwen3", True), ("roberta", False)]
)
def test_gradients_equal_pytorch(request, tmp_path, name, remat):
    assert gradient_error(load(request.getfixturevalue(name)), tmp_path, remat=remat) < 1e-4


@pytest.mark.parametrize("name", ["stella", "qwen3"])
def test_bfloat16_on_a_cpu_is_near_pytorch(request, tmp_path, name):
    folder = request.getfixturevalue(name)
    embedder = load(folder, "bfloat16")
    assert (
        1e-5 < abs(embedder.embed(TEXTS[8:], "passage") - vectors(folder, TEXTS[8:])).max() < 0.02
    )
    assert gradient_error(embedder, tmp_path) < 0.03


def test_qwen3_on_the_gpus_code_path_is_near_pytorch(qwen3, tmp_path, monkeypatch):
    """XLA stands in for cuDNN, behind the same arguments for causal and grouped attention."""
    kernel, used = jax.nn.dot_product_attention, set()

    def stand_in(*inputs, implementation, **options):
        used.add((implementation, *(part.dtype.name for part in inputs)))
        return kernel(*(part.astype("float32") for part in inputs), **options).astype("bfloat16")

    compute = Compute("gpu", True)
    monkeypatch.setattr("criticr_jax.models.embedder.select_compute", lambda *_: compute)
    monkeypatch.setattr("criticr_jax.models.attention.has_native_bfloat16", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    assert gradient_error(load(qwen3), tmp_path) < 0.08
    assert used == {("cudnn", "bfloat16", "bfloat16", "bfloat16")}


def test_stella_drops_out_where_pytorch_does(stella, monkeypatch):
    """Halving stands in for the random masks on both sides."""
    embedder, reference, sites = load(stella), tiny.reference(stella).train(), []

    def create_halving(rate, keys, site):
        sites.append(site)
        return lambda values: values / 2 if keys is not None and rate == 0.1 else values

    monkeypatch.setattr(encoder, "create_dropout", create_halving)
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, values: values / 2)
    stream = pack(
        embedder.tokenize(["w1 w2"], "passage"), np.arange(1), StreamShape.from_bands(8, ((1, 8),))
    )
    actual = jax.jit(lambda model: model(stream, np.uint32(0)))(embedder.model)
    expected = reference(reference.preprocess(["w1 w2"]))["sentence_embedding"].detach()
    np.testing.assert_allclose(actual, expected / expected.norm(), atol=1e-5)
    assert len(set(sites[1:])) == 3


@pytest.mark.parametrize(
    ("packed", "config"),
    [
        (True, {"type_vocab_size": 0}),
        (False, {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 3.0}}),
    ],
)
def test_transformers_own_gte_folders_are_read_and_written(tmp_path, packed, config):
    folder = tiny.write_transformer(tmp_path / "gte", "GteModel", pad_token_id=0, **config)
    network = transformers.AutoModel.from_pretrained(folder)
    network.save_pretrained(folder, save_original_format=packed)
    assert any("qkv_proj" in name for name in tiny.read_tensors(folder)) == packed
    embedder = load(folder, pooling="mean")
    np.testing.assert_allclose(embedder.embed(TEXTS, "query"), vectors(folder, TEXTS), atol=1e-5)
    save_embedder(embedder, tmp_path / "saved")
    np.testing.assert_equal(tiny.read_tensors(tmp_path / "saved"), tiny.read_tensors(folder))


def test_qwen3_is_read_from_shards_with_a_prefix_and_a_language_model_head(tmp_path):
    options = {"shard_size": "40KB", "tie_word_embeddings": False}
    folder = tiny.write_qwen3(tmp_path, "Qwen3ForCausalLM", **options)
    assert len(list(folder.glob("*.safetensors"))) > 2
    np.testing.assert_allclose(
        load(folder).embed(TEXTS, "passage"), vectors(folder, TEXTS), atol=1e-5
    )


def test_xlm_roberta_splits_on_spaces_as_transformers_does_whatever_its_file_says(tmp_path):
    folder = tiny.write_transformer(tmp_path, "XLMRobertaModel")
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    tiny.edit_json(folder / "tokenizer.json", pre_tokenizer=metaspace)
    embedder = load(folder, pooling="mean")
    assert_same_tokens(embedder, tiny.reference(folder))
    np.testing.assert_allclose(embedder.embed(TEXTS, "query"), vectors(folder, TEXTS), atol=1e-5)


def test_robertas_usable_length_leaves_out_the_positions_up_to_its_padding(roberta, tmp_path):
    folder = shutil.copytree(roberta, tmp_path / "copy")
    tiny.edit_json(folder / "tokenizer_config.json", model_max_length=10**30)
    assert describe(folder, ModelSettings(model=folder)).max_length == 96
    with pytest.raises(CriticrError, match="only 96 positions"):
        load(folder, max_length=97)


@pytest.mark.hub
def test_real_roberta_equals_sentence_transformers_and_keeps_its_tokenizer_files(tmp_path):
    name = "FacebookAI/roberta-base"
    embedder, reference = load(name, pooling="mean"), tiny.reference(name)
    assert_same_tokens(embedder, reference)
    expected = reference.encode(AWKWARD, normalize_embeddings=True, batch_size=1)
    np.testing.assert_allclose(embedder.embed(AWKWARD, "passage"), expected, atol=1e-5)
    save_embedder(embedder, tmp_path)
    for file in ("vocab.json", "merges.txt"):
        assert (tmp_path / file).read_bytes() == (embedder.folder / file).read_bytes()


def test_another_of_stellas_heads_is_chosen_by_width(stella, tmp_path):
    edited = shutil.copytree(stella, tmp_path / "edited")
    tiny.write_modules(edited, "mean_tokens", {}, ("2_Dense_16", "Dense"))
    embedder = load(stella, head_width=16)
    np.testing.assert_allclose(embedder.embed(TEXTS, "passage"), vectors(edited, TEXTS), atol=1e-5)
    assert embedder.fingerprint != load(stella).fingerprint
    save_embedder(embedder, tmp_path / "saved")
    assert load(tmp_path / "saved", head_width=16).dimensions == 16
    with pytest.raises(CriticrError, match=r"no Dense head of width 768.*: 16, 24"):
        load(stella, head_width=768)
    tiny.edit_json(edited / "2_Dense_16/config.json", out_features=17)
    with pytest.raises(CriticrError, match=r"linear.weight \(16, 32\).*\(17, 32\)"):
        load(edited)


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        (tiny.STELLA_CONFIG, {"logn_attention_scale": True}, "logn_attention_scale True"),
        (tiny.STELLA_CONFIG, {"layer_norm_type": "rms_norm"}, "layer_norm_type 'rms_norm'"),
        (tiny.STELLA_CONFIG, {"position_embedding_type": "absolute"}, "'absolute'"),
        (tiny.STELLA_CONFIG, {"pack_qkv": False}, "pack_qkv False"),
        (tiny.STELLA_CONFIG, {"rope_scaling": {"type": "dynamic"}}, "RoPE type 'dynamic'"),
        (tiny.STELLA_CONFIG, {"rope_scaling": {"type": "ntk", "mixed_b": 0.6}}, "mixed_b 0.6"),
        (tiny.QWEN3_CONFIG, {"use_sliding_window": True}, "use_sliding_window True"),
        (tiny.QWEN3_CONFIG, {"layer_types": ["sliding_attention"]}, "'sliding_attention'"),
        (tiny.QWEN3_CONFIG, {"rope_parameters": {"rope_type": "yarn"}}, "RoPE type 'yarn'"),
        (tiny.QWEN3_CONFIG, {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        (tiny.QWEN3_CONFIG, {"attention_bias": True}, "attention_bias True"),
        (tiny.QWEN3_CONFIG, {"is_causal": False}, "is_causal False"),
    ],
    ids=range(12),
)
def test_options_that_are_not_implemented_are_refused_by_name(tmp_path, config, change, message):
    tiny.write_json(tmp_path / "config.json", config | change)
    with pytest.raises(CriticrError, match=rf"config.json: .*{message} is not supported"):
        read_architecture(tmp_path)


@pytest.mark.parametrize("name", ["model", "stella", "qwen3", "roberta"])
def test_sizes_are_known_from_json_files_alone(request, tmp_path, name):
    folder = request.getfixturevalue(name)
    weightless = shutil.ignore_patterns("*.safetensors", "*.bin", "tokenizer.json")
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=weightless)
    description, reference = describe(copy, ModelSettings(model=copy)), tiny.reference(folder)
    named = reference[0].auto_model.named_parameters()
    assert description.encoder.parameters == sum(p.numel() for n, p in named if "pooler" not in n)
    assert description.dimensions == reference.encode("w1").size


@pytest.mark.parametrize(
    "change", [{"rope_theta": 10}, {"rope_scaling": {"type": "linear", "factor": 2}}]
)
def test_the_fingerprint_covers_the_rotation_and_survives_json(qwen3, tmp_path, change):
    copy, before = shutil.copytree(qwen3, tmp_path / "copy"), load(qwen3).fingerprint
    assert load(copy).fingerprint == json.loads(json.dumps(before))
    tiny.edit_json(copy / "config.json", **change)
    assert load(copy).fingerprint != before
