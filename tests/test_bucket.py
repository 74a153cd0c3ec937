"""Indexes on an object store. `test_pipeline.py` resumes a whole run on one."""

import json
import time

import pytest

from tests import processes, tiny
from tests.fake_gcs import FakeBucket
from tests.retrieval.test_search import needs_scann

INDEX_AND_SEARCH = """if True:
    import json, sys, criticr_jax
    from criticr_jax.retrieval.index import Index
    for line in sys.stdin:
        settings = json.loads(line)
        queries = settings.pop("queries", None)
        try:
            if queries:
                result = [hits[0].id for hits in Index(settings["out"]).search(queries, 1)]
            else:
                result = criticr_jax.index(**settings)
        except criticr_jax.CriticrError as error:
            result = str(error)
        print(json.dumps(result), flush=True)"""


@pytest.fixture(scope="module")
def bucket():
    with FakeBucket() as running:
        yield running
        assert not running.refused


@pytest.fixture(scope="module")
def call(bucket):
    """One process for all calls, since the clients read their address from the environment."""
    with processes.converse(INDEX_AND_SEARCH, bucket.environment) as ask:
        yield ask


@pytest.mark.parametrize("kind", [pytest.param("scann", marks=needs_scann), "bm25"])
def test_an_index_is_built_mended_and_moved(bucket, call, model, kind):
    texts = [f"{text} w1 w2 w3" for text in tiny.texts(2000, 14)]
    lines = "".join(json.dumps({"id": n, "contents": text}) + "\n" for n, text in enumerate(texts))
    for path in filter(lambda path: path.is_file(), model.rglob("*")):
        bucket.put(f"{kind}/model/{path.relative_to(model)}", path.read_bytes())
    settings = {
        "kind": kind,
        "corpus": bucket.put("corpus.jsonl", lines.encode()),
        "shard_rows": 999,
    }
    settings |= {"model": f"{bucket.url}/{kind}/model", "out": f"{bucket.url}/{kind}/index"}
    assert call(**settings)["kind"] == kind

    damaged = max(bucket.names(f"{kind}/index/{kind}/"), key=lambda name: len(bucket.objects[name]))
    bucket.put(damaged, bucket.objects[damaged][:-1])
    assert f"{bucket.url}/{damaged} is missing or was changed" in call(**settings, queries=["w1"])
    bucket.writes.clear()
    call(**settings)
    assert damaged in bucket.writes and not any("/vectors/" in name for name in bucket.writes)

    for name in bucket.names(f"{kind}/"):
        bucket.put(f"moved/{name}", bucket.objects.pop(name))
    rows = [row for row, text in enumerate(texts) if len(text.split()) > 12][:40]
    found = call(out=f"{bucket.url}/moved/{kind}/index", queries=[texts[row] for row in rows])
    assert sum(hit == str(row) for hit, row in zip(found, rows, strict=True)) >= 36


def test_a_log_is_uploaded_while_it_is_open_in_segments_of_whole_records(bucket):
    code = """if True:
        import sys, time
        from criticr_jax.data import appending, locations
        appending.SECONDS_BETWEEN_WRITES, appending._SEGMENT_BYTES = 0.01, 5
        with appending.open_log(locations.to_location("gs://bucket/log/a.jsonl")) as append:
            for line in sys.stdin:
                append(line.encode())
                print(0, flush=True)"""
    with processes.converse(code, bucket.environment) as ask:
        for count in range(1, 6):
            ask()
            deadline = time.monotonic() + 60
            while sum(len(bucket.objects[name]) for name in bucket.names("log/")) < 3 * count:
                assert time.monotonic() < deadline
                time.sleep(0.01)
    assert [bucket.objects[name] for name in bucket.names("log/")] == [b"{}\n{}\n"] * 2 + [b"{}\n"]


def test_bad_input_and_a_closed_bucket_are_explained_and_leave_nothing(bucket, call):
    corpus = bucket.put("bad.jsonl", b'{"id": 1, "contents": "a"}\n{"id": 2}\n')
    settings = {"kind": "bm25", "corpus": corpus, "out": f"{bucket.url}/bad"}
    assert f"{corpus}, line 2: unknown schema" in call(**settings)
    assert bucket.names("bad/") == ["bad/criticr.json"]
    assert "does not exist" in call(**settings | {"corpus": f"{bucket.url}/absent.jsonl"})
    assert "credentials" in call(**settings | {"out": "gs://closed/index"})


def test_a_live_writer_keeps_a_folder_and_a_dead_one_loses_it(bucket):
    code = """if True:
        import contextlib, json, sys, time, criticr_jax
        from criticr_jax.data import folders, locations, locks
        locks.SECONDS_BETWEEN_BEATS, locks._BEATS_UNTIL_DEAD = 0.05, 30
        path, stack, held = locations.to_location("gs://bucket/held"), contextlib.ExitStack(), []
        for line in sys.stdin:
            try:
                if share := json.loads(line).get("share"):
                    claim = folders.claim_folder(path, "trajectories", {}, share=share)
                    held.append(stack.enter_context(claim))
                held[0].require_held()
                print('"held"', flush=True)
            except criticr_jax.CriticrError as error:
                print(json.dumps(str(error)), flush=True)
        stack.close()"""
    bucket.put("held/.lock-killed-0-0", b"its last beat")
    with processes.converse(code, bucket.environment) as ask:
        assert [ask(share=[0, 2]), ask(share=[1, 2])] == ["held", "held"]
        assert "Another process is writing" in ask(share=[0, 3])
        assert len(bucket.names("held/.lock")) == 2
        deadline = time.monotonic() + 60
        while "took gs://bucket/held while this one was stalled" not in ask():
            assert time.monotonic() < deadline
            with bucket.lock:
                for name in bucket.names("held/.lock"):
                    del bucket.objects[name]
