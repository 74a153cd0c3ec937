import os
import pickle
import shutil
import tracemalloc
import zipfile

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch

from criticr_jax import CriticrError
from criticr_jax.models.description import describe
from criticr_jax.models.hub import find_model
from criticr_jax.models.runtime import Compute
from criticr_jax.models.saving import save_embedder
from criticr_jax.models.settings import ModelSettings
from criticr_jax.models.weights import StoredEncoder
from tests import tiny
from tests.models.oracle import load


def test_torch_files_are_read_as_torch_reads_them(tmp_path):
    whole = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    tensors = {
        "whole": torch.nn.Parameter(whole),
        "view": whole[1:, 2::2].T,
        "half": whole.half(),
        "brain": whole.bfloat16(),
        "ids": torch.arange(5).expand(1, -1),
        "scalar": torch.tensor(3.0),
    }
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    actual = tiny.read_tensors(tmp_path)
    assert actual.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert f"torch.{actual[name].dtype}" == str(tensor.dtype)
        assert actual[name].astype(np.float64).tolist() == tensor.double().tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_pickled_encoder_loads_but_safetensors_are_preferred(roberta, tmp_path, dtype):
    folder = shutil.copytree(roberta, tmp_path / "copy")
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    torch.save({name: t.to(dtype) for name, t in tensors.items()}, folder / "pytorch_model.bin")
    words = tensors["roberta.embeddings.word_embeddings.weight"]
    np.testing.assert_array_equal(load(folder).model.encoder.words[...], words)
    (folder / "model.safetensors").unlink()
    save_embedder(load(folder), tmp_path / "saved")
    expected = {name: tensor.to(dtype).float().numpy() for name, tensor in tensors.items()}
    np.testing.assert_equal(tiny.read_tensors(tmp_path / "saved"), expected)


def test_a_pickle_that_calls_code_is_refused_and_does_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"linear.weight": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CriticrError, match=r"pytorch_model.bin .*asks for \w+.mkdir"):
        tiny.read_tensors(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(CriticrError, match=r"before PyTorch 1\.6"):
        tiny.read_tensors(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept", [0, 16])
def test_a_tensor_that_reaches_past_its_storage_is_refused(tmp_path, kept):
    torch.save({"tail": torch.ones(100)[98:]}, tmp_path / "whole.bin")
    with (
        zipfile.ZipFile(tmp_path / "whole.bin") as whole,
        zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as cut,
    ):
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: kept if name.endswith("data/0") else None])
    with pytest.raises(CriticrError, match=r"cannot be read \(tail: "):
        tiny.read_tensors(tmp_path)


def test_a_training_checkpoint_is_not_taken_for_weights(tmp_path):
    torch.save({"epoch": 3}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CriticrError, match="epoch is not a tensor"):
        tiny.read_tensors(tmp_path)


def test_loading_holds_the_weights_once(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 8}
    stored = StoredEncoder(tiny.write_qwen3(tmp_path, **sizes))
    tracemalloc.start()
    stored.load(Compute("cpu", False))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 <= peak / (4 * stored.config.parameters) < 1.2


@pytest.fixture
def hub(stella, tmp_path, monkeypatch):
    """A repository, and a function that lists what has been downloaded from it."""
    remote, snapshot = shutil.copytree(stella, tmp_path / "remote"), tmp_path / "c0ffee"

    def list_files(folder):
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}

    def download(repository, *, revision, **patterns):
        assert repository == "a/b"
        assert revision == "c0ffee" or all("json" in name for name in patterns["allow_patterns"])
        for name in huggingface_hub.utils.filter_repo_objects(list_files(remote), **patterns):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(remote / name, snapshot / name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return remote, lambda: list_files(snapshot)


def test_the_hub_gives_one_head_the_models_code_and_pickles_only_where_needed(hub, tmp_path):
    remote, downloaded = hub
    for name in ("pytorch_model.bin", "training_args.bin"):
        (remote / name).write_bytes(b"unread")
    folder = find_model("a/b", weights=False)
    assert describe(folder, ModelSettings(model="a/b", head_width=16)).dimensions == 16
    assert all(name.endswith(".json") and name != "tokenizer.json" for name in downloaded())
    save_embedder(load("a/b", head_width=16), tmp_path / "saved")
    assert {name for name in downloaded() if not name.endswith(".json")} == {
        "model.safetensors",
        "2_Dense_16/pytorch_model.bin",
        "configuration.py",
        "modeling.py",
    }
    for name in ("configuration.py", "modeling.py"):
        assert (tmp_path / "saved" / name).read_text() == (remote / name).read_text()
    assert "modeling.NewModel" in (tmp_path / "saved/config.json").read_text()


@pytest.mark.parametrize("open_model", [load, find_model])
def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, open_model):
    remote, downloaded = hub
    tiny.edit_json(remote / "config.json", model_type="t5")
    with pytest.raises(CriticrError, match=r"'t5'.*roberta, xlm-roberta, new, gte, qwen3"):
        open_model("a/b")
    assert all(name.endswith(".json") for name in downloaded())
