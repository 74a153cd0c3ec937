import functools
import logging
import shutil
import tracemalloc
import types
from unittest import mock

import numpy as np
import pytest

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.data.hosts import Hosts
from criticr_jax.models.embedder import Embedder
from criticr_jax.retrieval import scann_parts, sizing
from criticr_jax.retrieval.encoding import encode_corpus
from criticr_jax.retrieval.index import Index
from criticr_jax.retrieval.passage_store import PassageStore
from criticr_jax.retrieval.settings import EncodeConfig, IndexConfig, OpenIndexSettings
from tests import processes, tiny
from tests.retrieval.test_search import needs_scann


@pytest.fixture(scope="module")
def large_corpus(tmp_path_factory):
    rows = [{"id": row, "contents": text} for row, text in enumerate(tiny.texts(4000, 14))]
    return tiny.write_lines(tmp_path_factory.mktemp("large") / "corpus.jsonl", rows)


def test_search_equals_sentence_transformers_and_k_may_exceed_the_corpus(index, model, passages):
    reference = tiny.reference(model)
    scores = reference.encode(passages) @ reference.encode("w5 w6")
    (hits,) = criticr_jax.search(index=index, query="w5 w6", k=1000, precision="float32")
    assert len(hits) == len(passages)
    assert [hit["id"] for hit in hits[:5]] == [f"p{row}" for row in np.argsort(-scores)[:5]]
    assert hits[0]["contents"] == passages[scores.argmax()]
    np.testing.assert_allclose([hit["score"] for hit in hits], np.sort(scores)[::-1], atol=1e-5)


def test_all_devices_encode_and_a_damaged_file_is_named_and_alone_written_again(
    model, corpus, passages, tmp_path, monkeypatch
):
    settings = {"model": model, "corpus": corpus, "out": tmp_path, "shard_rows": 100}
    settings |= {"storage": "float16", "precision": "float32"}
    devices, embed = set(), Embedder.embed_tokens

    def noting_device(self, tokens, device=0, advance=None):
        devices.add(device)
        return embed(self, tokens, device, advance)

    monkeypatch.setattr(Embedder, "embed_tokens", noting_device)
    criticr_jax.index(**settings)
    assert len(devices) == 3
    first, second, third = sorted((tmp_path / "vectors").iterdir())
    vectors = np.concatenate([np.load(path) for path in (first, second, third)])
    assert vectors.dtype == np.float16
    np.testing.assert_allclose(vectors, tiny.reference(model).encode(passages), atol=3e-4)
    written = first.stat().st_mtime_ns
    for path in (second, third, tmp_path / "passages.jsonl", tmp_path / "passage_offsets.npy"):
        whole = path.read_bytes()
        path.unlink() if path == third else path.write_bytes(whole[:-9])
        with pytest.raises(CriticrError, match=rf"{path.name} is.*repeat the index command"):
            criticr_jax.search(index=tmp_path, query="w1")
        criticr_jax.index(**settings)
        assert path.read_bytes() == whole
    assert first.stat().st_mtime_ns == written


@needs_scann
def test_a_full_disk_names_the_file_at_each_step_and_indexing_resumes(
    model, large_corpus, tmp_path
):
    index = "index", "--model", model, "--corpus", large_corpus, "--out", tmp_path
    index += "--kind", "scann", "--shard-rows", 2500
    for most_bytes, name in (
        (100_000, "passages.jsonl"),
        (300_000, "vectors/000000.npy"),
        (400_000, "scann/0-4000"),
    ):
        assert f"{tmp_path}/{name}" in processes.on_full_disk(most_bytes, *index)
        assert not list(tmp_path.rglob("*.partial"))
    built = criticr_jax.index(
        model=model, corpus=large_corpus, out=tmp_path, kind="scann", shard_rows=2500
    )
    assert built["scann"][0]["recall"] > 0.9


def test_instructions_reach_an_embedder_that_follows_them(corpus, passages, tmp_path):
    model = tiny.write_embedder(tmp_path, prompts={"query": "Instruct: w1\nQuery: "})
    criticr_jax.index(model=model, corpus=corpus, out=tmp_path / "index", precision="float32")
    index = Index(tmp_path / "index", OpenIndexSettings(precision="float32"))
    reference = tiny.reference(model)
    for hits, task in zip(index.search(["w5"] * 2, 1, ["", "w7 w8"]), ("w1", "w7 w8"), strict=True):
        scores = reference.encode(passages) @ reference.encode(f"Instruct: {task}\nQuery: w5")
        assert hits[0].score == pytest.approx(scores.max(), abs=1e-5)


def test_another_encoder_or_corpus_is_refused_saying_what_differs(index, model, corpus, tmp_path):
    other = tiny.write_embedder(tmp_path, seed=1)
    with pytest.raises(CriticrError, match=r"another encoder.*weights was"):
        criticr_jax.search(index=index, query="w1", model=other)
    reshaped = shutil.copytree(model, tmp_path / "reshaped")
    tiny.edit_json(reshaped / "config.json", num_attention_heads=2)
    shorter = tiny.write_lines(tmp_path / "c.jsonl", [{"id": 1, "contents": "w1"}])
    for change, message in [
        ({"model": other}, "encoder.weights was"),
        ({"pooling": "cls"}, "encoder.pooling was 'mean' and is now 'cls'"),
        ({"query_prompt": "query: "}, "encoder.query_prompt was"),
        ({"corpus": shorter}, "corpus was"),
        ({"model": reshaped}, "encoder.heads was 4 and is now 2"),
        ({"precision": "bfloat16"}, "precision was"),
        ({"kind": "scann"}, "kind was 'auto'"),
    ]:
        with pytest.raises(CriticrError, match=message):
            criticr_jax.index(
                **{"model": model, "corpus": corpus, "out": index, "precision": "float32"} | change
            )


def test_an_index_remembers_its_prompts_and_moves_with_its_model(model, corpus, passages, tmp_path):
    prompts = {"query_prompt": "query: ", "passage_prompt": "query: "}
    copy = shutil.copytree(model, tmp_path / "here/model")
    criticr_jax.index(model=copy, corpus=corpus, out=tmp_path / "here/index", **prompts)
    there = (tmp_path / "here").rename(tmp_path / "there")
    ((hit,),) = Index(there / "index").search([passages[3]], 1)
    assert (hit.id, hit.score) == ("p3", pytest.approx(1, abs=1e-5))
    shutil.rmtree(there / "model")
    with pytest.raises(CriticrError, match=r"no longer at.*--model"):
        Index(there / "index")
    assert (
        criticr_jax.search(index=there / "index", query=passages[3], model=model)[0][0]["id"]
        == "p3"
    )


def test_encoded_vectors_can_be_indexed_but_wrong_ones_cannot(model, corpus, passages, tmp_path):
    source, path = {"model": model, "corpus": corpus}, tmp_path / "vectors.npy"
    criticr_jax.encode(**source, out=path, precision="float32")
    assert list(tmp_path.iterdir()) == [path]
    vectors = np.load(path)
    np.testing.assert_allclose(vectors, tiny.reference(model).encode(passages), atol=1e-5)
    with pytest.raises(CriticrError, match="already exists"):
        criticr_jax.encode(**source, out=path)
    for wrong, message in ((vectors[::-1], "order of rows"), (vectors[1:], "of shape")):
        np.save(tmp_path / "wrong.npy", wrong)
        with pytest.raises(CriticrError, match=message):
            criticr_jax.index(**source, vectors=tmp_path / "wrong.npy", out=tmp_path / "index")
    np.save(tmp_path / "wrong.npy", np.asfortranarray(vectors))
    with pytest.raises(CriticrError, match="row by row"):
        criticr_jax.index(**source, vectors=tmp_path / "wrong.npy", out=tmp_path / "index")
    criticr_jax.index(**source, vectors=path, out=tmp_path / "index")
    assert criticr_jax.search(index=tmp_path / "index", query=passages[9])[0][0]["id"] == "p9"


@pytest.mark.parametrize("has_single_file", [True, False])
def test_an_interrupted_encode_resumes_with_the_missing_shards_alone(
    model, corpus, passages, tmp_path, monkeypatch, has_single_file
):
    """Several hosts, and releases up to 0.4.0, leave shard files."""
    settings = {"model": model, "corpus": corpus, "precision": "float32"}
    monkeypatch.setattr(
        IndexConfig, "taken_from", functools.partial(IndexConfig.taken_from, shard_rows=70)
    )
    path, work_directory = tmp_path / "v.npy", tmp_path / "v.npy.shards"
    read_contents, encoded_spans = PassageStore.contents, []

    def fail_at_second_shard(store, span):
        if span.start == 70:
            raise KeyboardInterrupt
        return read_contents(store, span)

    monkeypatch.setattr(PassageStore, "contents", fail_at_second_shard)
    with pytest.raises(KeyboardInterrupt):
        if has_single_file:
            criticr_jax.encode(**settings, out=path)
        else:
            criticr_jax.index(
                **settings, out=work_directory, kind="exact", shard_rows=70, storage="float32"
            )
    assert not path.exists() and (work_directory / "vectors").exists() != has_single_file
    partial_inode = has_single_file and (work_directory / "vectors.npy").stat().st_ino

    if has_single_file:
        with pytest.raises(CriticrError, match="--process-count 1"):
            encode_corpus(EncodeConfig(**settings, out=path), Hosts(count=2))

    def record_span(store, span):
        encoded_spans.append(span)
        return read_contents(store, span)

    monkeypatch.setattr(PassageStore, "contents", record_span)
    criticr_jax.encode(**settings, out=path)
    assert range(70, 140) in encoded_spans and range(70) not in encoded_spans
    assert list(tmp_path.iterdir()) == [path] and path.stat().st_size == 128 + 300 * 32 * 4
    assert not has_single_file or path.stat().st_ino == partial_inode
    np.testing.assert_allclose(np.load(path), tiny.reference(model).encode(passages), atol=1e-5)


def test_a_mended_corpus_is_indexed_into_the_same_folder(model, tmp_path):
    (corpus := tmp_path / "c.jsonl").write_text('{"id": 1, "contents": "w1"}\nbroken\n')
    with pytest.raises(CriticrError, match="line 2"):
        criticr_jax.index(model=model, corpus=corpus, out=tmp_path / "index")
    corpus.write_text('{"id": 1, "contents": "w1"}\n')
    built = criticr_jax.index(model=model, corpus=corpus, out=tmp_path / "index", kind="scann")
    assert (built["rows"], built["kind"]) == (1, "exact")


@needs_scann
def test_scann_is_built_in_parts_that_move_and_mend_and_reports_its_recall(
    model, large_corpus, tmp_path, caplog
):
    settings = {"model": model, "corpus": large_corpus, "kind": "scann", "scann_memory_gib": 1e-3}
    criticr_jax.index(**settings, out=tmp_path / "a")
    kept, damaged = sorted((tmp_path / "a/scann").glob("*/hashed_dataset.npy"))
    written = kept.stat().st_mtime_ns
    damaged.write_bytes(damaged.read_bytes()[:-9])
    with pytest.raises(CriticrError, match=r"2000-4000/hashed_dataset\.npy is missing or"):
        Index(tmp_path / "a")
    built = criticr_jax.index(**settings, out=tmp_path / "a")
    assert built["scann_parts"] == 2 and kept.stat().st_mtime_ns == written
    # ScaNN's own loader would unpickle this.
    kept.with_name("scann_docids.pkl").write_bytes(b"not a pickle")
    text, moved = tiny.texts(1, 14)[0], (tmp_path / "a").rename(tmp_path / "b")
    with caplog.at_level(logging.INFO):
        found = Index(moved).search(tiny.texts(4000, 14)[::20], 1)
    # ScaNN's partitions differ from build to build, so no single hit is certain.
    assert np.mean([hits[0].id == str(20 * row) for row, hits in enumerate(found)]) >= 0.95
    assert f"recall@1 is {built['scann'][0]['recall']:.3f}" in caplog.text
    assert len(criticr_jax.search(index=moved, query=text, k=5000)[0]) == 4000


@pytest.mark.parametrize(
    "lacking", ["not installed", pytest.param("GiB to build", marks=needs_scann)]
)
def test_scann_is_refused_before_encoding_and_auto_does_without(
    model, large_corpus, tmp_path, monkeypatch, lacking
):
    if lacking == "not installed":
        monkeypatch.setattr(sizing, "scann_is_installed", lambda: False)
    else:
        monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=1000))
    monkeypatch.setattr(sizing, "FEW_ROWS", 100)
    with pytest.raises(CriticrError, match=f"{lacking}.*--kind exact"):
        criticr_jax.index(model=model, corpus=large_corpus, out=tmp_path, kind="scann")
    assert not (tmp_path / "vectors").exists()
    assert criticr_jax.index(model=model, corpus=large_corpus, out=tmp_path)["kind"] == "exact"
    assert criticr_jax.search(index=tmp_path, query=tiny.texts(1, 14)[0])[0][0]["id"] == "0"


@needs_scann
def test_a_failed_scann_build_keeps_the_vectors_for_exact_search(
    model, large_corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(scann_parts, "_build", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        criticr_jax.index(model=model, corpus=large_corpus, out=tmp_path, kind="scann")
    written = (tmp_path / "vectors/000000.npy").stat().st_mtime_ns
    assert (
        criticr_jax.index(model=model, corpus=large_corpus, out=tmp_path, kind="exact")["rows"]
        == 4000
    )
    assert (tmp_path / "vectors/000000.npy").stat().st_mtime_ns == written


def test_memory_does_not_follow_the_size_of_the_corpus(model, tmp_path, caplog):
    def peak(count):
        rows = ({"id": n, "text": "w1 " * 60 + "x" * 2000} for n in range(count))
        corpus = tiny.write_lines(tmp_path / f"{count}.jsonl", rows)
        tracemalloc.start()
        criticr_jax.index(model=model, corpus=corpus, shard_rows=20, out=tmp_path / str(count))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    caplog.set_level("INFO", "criticr_jax")
    _, small, large = map(peak, (399, 400, 4000))
    # The larger corpus has 7.9 MB more text.
    assert large - small < 10**6
    assert "Encoded 4000 passages; 4000 were cut at 48 tokens" in caplog.text
