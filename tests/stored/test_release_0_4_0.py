"""Directories that release 0.4.0 wrote open and resume, with the results that it gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import criticr_jax
from criticr_jax.data.trajectory_files import read_trajectories, to_line
from criticr_jax.stopping.serialization import deserialize_term_counts
from criticr_jax.stopping.store import Store
from tests import tiny
from tests.retrieval.test_search import needs_scann
from tests.stored import commands
from tests.training.test_train import assert_weights_close

RELEASE = Path(__file__).parent / "release_0_4_0"
DENSE_INDEXES = [
    ("index-exact", commands.INDEX_EXACT),
    pytest.param("index-scann", commands.INDEX_SCANN, marks=needs_scann),
    pytest.param("index-scann-core", commands.INDEX_SCANN, marks=needs_scann),
]
PAIRS = [("pairs", commands.MINE), ("pairs-without-index", commands.MINE_WITHOUT_INDEX)]


@pytest.fixture(autouse=True)
def copy_of_release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


def read_expected(name):
    return json.loads((RELEASE / "expected" / f"{name}.json").read_text())


def read_manifest(directory):
    return json.loads(Path(directory, "criticr.json").read_text())


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def assert_unchanged(name):
    """The command accepted the stored directory, and did not build it again."""
    assert read_files(Path(name)) == read_files(RELEASE / name)


def list_key_paths(value, prefix=""):
    """Returns the path of every key in a JSON value."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return {prefix}
    return {path for key, item in value.items() for path in list_key_paths(item, f"{prefix}.{key}")}


def assert_same_weights(model, expected_model):
    for module in ("", "2_Dense"):
        actual, expected = (tiny.read_tensors(Path(m, module)) for m in (model, expected_model))
        assert actual.keys() == expected.keys()
        assert_weights_close(actual, expected, 1e-5)


@pytest.mark.parametrize(("name", "settings"), DENSE_INDEXES)
def test_stored_index_gives_the_same_hits(name, settings):
    """On any one Python, one of the ScaNN indexes is from the other build of ScaNN."""
    assert criticr_jax.index(**settings, out=name) == read_manifest(RELEASE / name)["result"]
    assert_unchanged(name)
    actual, expected = commands.search_index(name), read_expected(name)
    assert actual["id"] == expected["id"]
    np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-5)


@pytest.mark.parametrize(("name", "settings"), DENSE_INDEXES[:2])
def test_new_index_is_stored_in_the_same_form(name, settings):
    result = criticr_jax.index(**settings, out="new")
    stored = read_manifest(name)
    assert read_manifest("new")["inputs"] == stored["inputs"]
    assert list_key_paths(result) == list_key_paths(stored["result"])
    assert Path("new/passages.jsonl").read_bytes() == Path(name, "passages.jsonl").read_bytes()


def test_stored_trajectories_are_accepted_and_written_back_unchanged():
    with commands.serve_llm() as server:
        criticr_jax.collect(**commands.COLLECT, reasoner_url=server.url, out="trajectories")
    assert not server.requests
    lines = b"".join(map(to_line, read_trajectories([Path("trajectories")])))
    assert lines == (RELEASE / "trajectories/trajectories.jsonl").read_bytes()


@pytest.mark.parametrize(("name", "settings"), PAIRS)
def test_stored_pairs_are_accepted_and_read(name, settings):
    criticr_jax.mine(**settings, out=name)
    assert_unchanged(name)
    assert commands.export_pairs(name, "exported.jsonl") == read_expected(name)


@pytest.mark.parametrize(("name", "settings"), PAIRS)
def test_mining_again_gives_the_same_pairs_in_the_same_order(name, settings):
    assert criticr_jax.mine(**settings, out="new") == read_manifest(name)["result"]
    assert commands.export_pairs("new", "exported.jsonl") == read_expected(name)


def test_finished_training_is_accepted_and_exports_the_same_weights():
    criticr_jax.train(**commands.TRAIN, out="training")
    criticr_jax.export(checkpoint="training", out="exported")
    assert_unchanged("training")
    assert_unchanged("exported")
    criticr_jax.export(checkpoint="training", out="new")
    assert_same_weights("new", "exported")


def test_unfinished_training_resumes_to_the_weights_of_an_uninterrupted_run(caplog):
    with caplog.at_level("INFO", "criticr_jax"):
        result = criticr_jax.train(**commands.TRAIN, out="training-unfinished")
    assert "Resuming after step 3 " in caplog.text
    expected = read_manifest("training")["result"]
    assert list_key_paths(result) == list_key_paths(expected)
    assert result["epochs"] == [pytest.approx(epoch, abs=1e-4) for epoch in expected["epochs"]]
    criticr_jax.export(checkpoint="training-unfinished", out="new")
    assert_same_weights("new", "exported")


def test_new_checkpoint_has_the_same_array_names():
    def list_array_names(directory):
        metadata = next(Path(directory).glob("checkpoints/*/arrays/_METADATA"))
        return json.loads(metadata.read_text())["tree_metadata"].keys()

    criticr_jax.train(**commands.TRAIN | {"epochs": 1}, out="new")
    assert list_array_names("new") == list_array_names("training")


def test_stored_stopper_is_accepted_and_makes_the_same_decisions(caplog):
    def list_decisions(directory):
        rows = commands.read_lines(f"{directory}/trajectories.jsonl")
        return {row["id"]: (row["stop"], row["answer"], row["usage"]) for row in rows}

    criticr_jax.fit_stopper(**commands.FIT_STOPPER, out="stopper")
    assert_unchanged("stopper")
    with commands.serve_llm(multi_search=True) as server:
        criticr_jax.collect(**commands.COLLECT_WITH_STOPPER, reasoner_url=server.url, out="new")
    expected = list_decisions("stopped")
    assert len({json.dumps(stop) for stop, *_ in expected.values()}) > 1
    assert list_decisions("new") == expected
    assert read_manifest("new")["inputs"] == read_manifest("stopped")["inputs"]
    assert "another agent or index" not in caplog.text


def test_stopper_files_are_written_back_unchanged():
    Path("new").mkdir()
    stored, new = Store(Path("stopper"), "float32"), Store(Path("new"), "float32")
    new.write_heads(stored.read_heads(["quality", "utility"]))
    new.write_terms(deserialize_term_counts(json.loads(Path("stopper/terms.json").read_text())))
    for name in ("heads.json", "terms.json"):
        assert Path("new", name).read_bytes() == Path("stopper", name).read_bytes()


def test_unfinished_run_resumes_to_the_same_results():
    saved = commands.read_lines("run-unfinished/trajectories/critic-r/trajectories.jsonl")
    with commands.serve_llm() as server:
        results = criticr_jax.run(**commands.RUN, reasoner_url=server.url, out="run-unfinished")
    del results["provenance"]
    assert results == read_expected("run-unfinished")
    first_turns = sum(body.get("prompt", "").endswith("[assistant]") for _, body in server.requests)
    assert 0 < first_turns == len(commands.read_lines("eval-questions.jsonl")) - len(saved)
    for stage in ("index-base", "pairs", "training", "selection", "model", "index-trained"):
        assert_unchanged(f"run-unfinished/{stage}")
