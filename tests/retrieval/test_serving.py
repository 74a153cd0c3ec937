import asyncio
import concurrent.futures
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.data.batching import Batcher
from criticr_jax.data.retriever import Hit
from criticr_jax.retrieval import protocol, routes
from criticr_jax.retrieval.index import Index
from criticr_jax.retrieval.opening import open_retriever
from criticr_jax.retrieval.remote import RemoteIndex
from criticr_jax.retrieval.scann_tuning import TUNED_DEPTHS
from criticr_jax.retrieval.serving import serve_in_background
from criticr_jax.retrieval.settings import OpenIndexSettings
from tests import tiny

KEY = "CRITICR_RETRIEVER_KEY"


@pytest.fixture(scope="module", autouse=True)
def no_key():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(KEY, raising=False)
        yield


@pytest.fixture(scope="module")
def words(corpus, tmp_path_factory):
    """A BM25 index, which needs no compile."""
    out = tmp_path_factory.mktemp("bm25")
    criticr_jax.index(corpus=corpus, out=out, kind="bm25")
    return out


@pytest.fixture(scope="module")
def url(words):
    with serve_in_background(words) as url:
        yield url


def send(url, body=None, headers=None, route="/retrieve"):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    try:
        connection.request("GET" if body is None else "POST", route, data, headers or {})
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


def on_the_wire(found):
    return [
        [{"document": {"id": h.id, "contents": h.contents}, "score": h.score} for h in hits]
        for hits in found
    ]


def test_a_training_batch_gets_search_r1s_reply(url, words):
    queries = ["", *tiny.texts(2559, longest=6)]
    expected = on_the_wire(Index(words).search(queries, 3))
    asked = {"queries": queries, "topk": 3, "return_scores": True}
    assert send(url, asked) == (200, {"result": expected})
    bare = {"result": [[hit["document"] for hit in expected[1]]]}
    for more in ({}, {"topk": 0}, {"topk": None, "instruction": "Find it.", "other": 1}):
        assert send(url, {"queries": queries[1:2]} | more) == (200, bare)
    assert send(url, {"queries": []}) == (200, {"result": []})


def test_clients_with_mixed_depths_and_instructions_get_what_they_would_alone(
    model, corpus, tmp_path
):
    prompt = "{instruction} : "
    criticr_jax.index(
        model=model, corpus=corpus, out=tmp_path, precision="float32", query_prompt=prompt
    )
    local = Index(tmp_path, OpenIndexSettings(precision="float32"))
    asked = [(f"w{n} w{n + 1}", (2, 3, 5, 9)[n % 4], f"w{n % 3 + 50}") for n in range(24)]
    with (
        serve_in_background(tmp_path, precision="float32", warm_up=False) as url,
        open_retriever(url, OpenIndexSettings()) as remote,
        concurrent.futures.ThreadPoolExecutor(12) as clients,
    ):
        found = list(clients.map(lambda one: remote.search([one[0]], one[1], [one[2]]), asked))
        assert remote.fingerprint == local.fingerprint
    manifest = json.loads((tmp_path / "criticr.json").read_text())
    assert local.fingerprint == manifest["inputs"] | manifest["result"]["search"]
    for (query, k, instruction), (hits,) in zip(asked, found, strict=True):
        (alone,) = local.search([query], k, [instruction])
        assert [(h.id, h.contents) for h in hits] == [(h.id, h.contents) for h in alone]
        np.testing.assert_allclose([h.score for h in hits], [h.score for h in alone], atol=1e-5)


def test_nothing_compiles_after_warming_up(index, caplog):
    jax.clear_caches()
    with serve_in_background(index, precision="float32"), jax.log_compiles():
        # The server's programs are the whole process's.
        local = Index(index, OpenIndexSettings(precision="float32"))
        for count in (1, 2, 7, 30, 100, 400):
            for longest, k in ((5, 1), (20, 20), (60, 100)):
                local.search(tiny.texts(count, longest=longest, seed=count), k)
        assert "Compiling" not in caplog.text
        local.search(["w1"], 200)
    assert "Compiling" in caplog.text


class Gate:
    """Replaces the search. Its hits show the tuning that ScaNN would use, and `wait` blocks it."""

    def __init__(self, monkeypatch):
        self.opened, self.batches = threading.Event(), []
        self.entered, self.queued = threading.Semaphore(0), threading.Semaphore(0)
        submit = Batcher.__call__

        def counting(batcher, item):
            self.queued.release()
            return submit(batcher, item)

        monkeypatch.setattr(Index, "search", self.search)
        monkeypatch.setattr(Batcher, "__call__", counting)

    def search(self, queries, k, instructions=None):
        self.batches.append(queries)
        if "wait" in queries:
            self.entered.release()
            assert self.opened.wait(60)
        if "poison" in queries:
            raise OSError("/home/someone/index is gone")
        tuning = next((depth for depth in TUNED_DEPTHS if depth >= k), None)
        return [[Hit(query, 0, str(tuning))] * k for query in queries]


def test_waiting_clients_share_a_search_and_only_the_faulty_one_fails(url, monkeypatch):
    gate, depths = Gate(monkeypatch), {"a": 4, "b": 10, "poison": 7, "c": 5, "deeper": 11, "d": 3}
    with concurrent.futures.ThreadPoolExecutor(8) as clients:
        for _ in range(2):
            clients.submit(send, url, {"queries": ["wait"], "topk": 10})
            assert gate.entered.acquire(timeout=60)
        replies = {
            query: clients.submit(send, url, {"queries": [query], "topk": k})
            for query, k in depths.items()
        }
        assert all(gate.queued.acquire(timeout=60) for _ in range(len(depths) + 2))
        gate.opened.set()
    assert ["a", "b", "c", "poison"] in map(sorted, gate.batches)
    status, reply = replies.pop("poison").result()
    assert status == 500 and "someone" not in reply["error"]
    for query, reply in replies.items():
        tuning = {"d": "3", "deeper": "30"}.get(query, "10")
        hits = [{"id": query, "contents": tuning}] * depths[query]
        assert reply.result() == (200, {"result": [hits]})


def test_a_stuck_deep_search_fills_its_own_queue_and_holds_up_no_other(words, monkeypatch):
    gate, deep = Gate(monkeypatch), {"queries": ["wait"], "topk": 400}
    monkeypatch.setattr(routes, "_MOST_WAITING_HITS", 1000)
    with serve_in_background(words) as url, concurrent.futures.ThreadPoolExecutor(2) as clients:
        for _ in range(2):
            stuck = clients.submit(send, url, deep)
            assert gate.entered.acquire(timeout=60)
        full, shallow = send(url, deep), send(url, {"queries": ["a"] * 100})
        gate.opened.set()
        assert full[0] == 503 and "queue is full" in full[1]["error"]
        assert shallow[0] == stuck.result()[0] == 200
        assert send(url, deep)[0] == 200


def test_a_batcher_caps_its_batches_and_skips_what_was_cancelled():
    batches = []

    async def work():
        batcher = Batcher(lambda items: batches.append(items) or items, cost=abs, most_cost=5)
        futures = [batcher(item) for item in (1, 9, 2, 3, 7, 1)]
        futures.pop(1).cancel()
        return await asyncio.gather(*futures)

    assert asyncio.run(work()) == [1, 2, 3, 7, 1]
    assert batches == [[1, 2, 3], [7], [1]]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "Invalid JSON"),
        (b'{"queries": ["\xff"]}', 400, "Invalid JSON"),
        (b'{"queries": ["\\ud800"]}', 400, "Invalid JSON"),
        (b'{"queries": [], "x": ' + b"[" * 9999 + b"]" * 9999 + b"}", 400, "recursion"),
        ({"query": "a"}, 400, "Bad queries"),
        ({"queries": ["a", 1]}, 400, "Bad queries.1"),
        ({"queries": ["a"], "topk": -1}, 400, "Bad topk"),
        ({"queries": ["a"], "topk": 10_001}, 400, "10000"),
        ({"queries": ["a"] * 8193}, 413, "8192 queries"),
        ({"queries": ["a"] * 300, "topk": 1000}, 413, "262144 hits"),
        (None, 404, "POST /retrieve"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_its_fault(url, body, status, message):
    got, reply = send(url, body)
    assert got == status and message in reply["error"]


def test_a_large_body_is_refused_whether_or_not_it_states_its_length(url):
    assert send(url, b"{}", {"Content-Length": str(protocol.MOST_BODY_BYTES + 1)})[0] == 413
    assert send(url, iter([b" " * 2**20] * 16 + [b"{}"]))[0] == 413


def test_without_a_token_only_loopback_names_are_served(url):
    for host, status in {"[::1]:1": 200, "localhost": 200, "127.0.0.1.example:1": 403}.items():
        assert send(url, {"queries": ["w1"]}, {"Host": host})[0] == status
        assert send(url, None, {"Host": host}, "/health")[0] == status


def test_a_token_is_enforced_on_loopback_too(words, monkeypatch):
    monkeypatch.setenv(KEY, "secret")
    with serve_in_background(words) as url:
        for given in ("", "Bearer secre", "Basic secret", "Bearer s\xe9cret"):
            assert send(url, {"queries": ["w1"]}, {"Authorization": given})[0] == 401
        assert send(url, route="/health") == (200, {"status": "ok"})
        with RemoteIndex(url) as remote:
            assert remote.search(["w1"], 2) == Index(words).search(["w1"], 2)
            assert remote.fingerprint == Index(words).fingerprint
        monkeypatch.delenv(KEY)
        with pytest.raises(CriticrError, match=KEY), RemoteIndex(url):
            pass


def test_a_bad_address_is_refused_before_the_index_is_opened(url, monkeypatch):
    def start(**settings):
        serve_in_background("no index", **settings).__enter__()

    with pytest.raises(CriticrError, match="free --port"):
        start(port=url.rpartition(":")[2])
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It was bound."))
    for host in ("0.0.0.0", "::", "0"):
        with pytest.raises(CriticrError, match=KEY):
            start(host=host)
    # No name has so long a label, so none is looked up.
    with pytest.raises(CriticrError, match="is unknown"):
        start(host="a" * 64)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_serving_with_a_summary(words, stop):
    program = (
        "import json, logging, signal, sys; logging.basicConfig(level='INFO');"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from criticr_jax.retrieval import serving, settings;"
        "print(json.dumps(serving.serve_index(settings.ServeConfig(index=sys.argv[1], port=0))))"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command, environment = [sys.executable, "-c", program, words], os.environ | {KEY: "secret"}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            url = next(m[1] for line in process.stderr if (m := re.search(r"(http\S+)/r", line)))
            send(url, {"queries": ["w1", "w2"]}, {"Authorization": "Bearer secret"})
            with socket.create_connection(("127.0.0.1", url.rpartition(":")[2])) as client:
                client.sendall(b"GET /health HTTP/1.1\r\nAuthorization : Bearer secret\r\n\r\n")
                assert b" 400 " in client.recv(100)
            process.send_signal(stop)
            output, log = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0 and "Traceback" not in log and "secret" not in log + output
    counts = {"requests": 1, "queries": 2, "refused": 0, "failed": 0, "searches": 1}
    assert json.loads(output) == {"url": url} | counts
