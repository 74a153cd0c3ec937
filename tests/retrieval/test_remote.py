import contextlib
import http.server
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import tenacity

from criticr_jax import CriticrError
from criticr_jax.data.retriever import DEFAULT_INSTRUCTION, Hit
from criticr_jax.retrieval import protocol, remote
from criticr_jax.retrieval.remote import RemoteIndex, SearchFailed
from criticr_jax.retrieval.settings import SearchConfig

DROP, STALL = object(), object()


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(remote, "_BACKOFF", tenacity.wait_none())
    monkeypatch.delenv("CRITICR_RETRIEVER_KEY", raising=False)


def echo(body):
    """As Critic-R's server does, it fails without an instruction or without scores."""
    assert body["return_scores"]
    documents = [{"id": query, "contents": body["instruction"]} for query in body["queries"]]
    return 200, {"result": [[{"document": one, "score": body["topk"]}] for one in documents]}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        size = int(self.headers["Content-Length"])
        body, server = json.loads(self.rfile.read(size)), self.server
        server.seen.append((self.path, size, self.headers["Authorization"]))
        reply = server.script.pop(0) if server.script else server.answer(body)
        if reply is STALL:
            server.closing.wait(60)
        elif reply is not DROP:
            status, text = reply
            data = (text if isinstance(text, str) else json.dumps(text)).encode()
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def other_server(answer=echo):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.answer, server.script, server.seen = answer, [], []
        server.closing, server.url = threading.Event(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def server():
    with other_server() as server:
        yield server


def test_a_large_batch_is_grouped_and_split_and_comes_back_in_order(server):
    queries = [f"q{number}" for number in range(1000)]
    instructions = [("", "one", "two")[number % 3] for number in range(1000)]
    with RemoteIndex(f"{server.url}/retrieve/") as index:
        found = index.search(queries, 5, instructions)
        assert index.search([], 5) == []
        assert index.search(["a\ud800"], 1) == [[Hit("a?", 1, DEFAULT_INSTRUCTION)]]
        index.search(["\N{GRINNING FACE}" * 40_000] * 50, 1)
    pairs = zip(queries, instructions, strict=True)
    assert found == [[Hit(query, 5, given or DEFAULT_INSTRUCTION)] for query, given in pairs]
    paths, sizes, _ = zip(*server.seen, strict=True)
    assert set(paths) == {"/retrieve"} and len(paths) < 50
    assert max(sizes) <= protocol.MOST_BODY_BYTES


def test_requests_are_in_flight_together(server):
    together = threading.Barrier(3, timeout=30)
    with RemoteIndex(server.url, retries=0) as index:
        server.answer = lambda body: (together.wait(), echo(body))[1]
        assert len(index.search(["a", "b", "c"], 1, ["x", "y", "z"])) == 3


def test_the_documents_of_real_servers_are_read(server):
    hits = [
        {"document": {"id": 7, "contents": "a", "url": "b"}, "score": float("nan")},
        {"document": {"title": "T", "text": "b"}, "score": float("-inf")},
        {"document": {"id": None, "contents": "c\ud800"}, "score": "2.5"},
        {"docid": "x", "contents": "d"},
        {"contents": "beyond k"},
    ]
    with RemoteIndex(server.url) as index:
        server.script = [(200, {"result": [hits, []]})]
        assert index.search(["a", "b"], 4) == [
            [Hit("7", 0, "a"), Hit("", 0, "T\nb"), Hit("", 2.5, "c?"), Hit("x", 0, "d")],
            [],
        ]


@pytest.mark.parametrize(
    "fault",
    [
        DROP,
        (429, "Slow down"),
        (500, "Internal Server Error"),
        (200, "<html>"),
        (200, "[" * 9999),
        (200, {"result": []}),
        (200, {"result": [[], []]}),
        (200, {"result": [["Out of memory"]]}),
        (200, {"result": [[{"error": "Out of memory"}]]}),
        (200, {"result": [[]], "error": "Out of memory"}),
    ],
)
def test_a_fault_is_retried_then_fails_the_queries_or_stops_the_run(server, fault):
    with RemoteIndex(server.url, retries=2) as index:
        server.script = [fault] * 2
        assert index.search(["a"], 1) == [[Hit("a", 1, DEFAULT_INSTRUCTION)]]
        server.script = [fault] * 3
        with pytest.raises(SearchFailed):
            index.search(["a"], 1)
        server.answer = lambda _: fault
        with pytest.raises(CriticrError, match="keeps failing"):
            index.search(["a"], 1)


def test_a_request_that_stalls_is_sent_again(server):
    server.script = [STALL]
    with RemoteIndex(server.url, seconds=0.3, retries=20):
        assert len(server.seen) >= 2


@pytest.mark.parametrize("status", [307, 401, 404, 422])
def test_a_refusal_on_entering_is_final_and_hides_the_key(server, monkeypatch, status):
    monkeypatch.setenv("CRITICR_RETRIEVER_KEY", "secret")
    server.script = [(status, "x" * 285 + " secret")]
    with pytest.raises(CriticrError, match=f"HTTP {status}") as caught, RemoteIndex(server.url):
        pass
    assert "sec" not in str(caught.value)
    assert [(path, key) for path, _, key in server.seen] == [("/retrieve", "Bearer secret")]


def test_a_server_that_never_answers_is_found_on_entering():
    with (
        other_server(lambda _: DROP) as server,
        pytest.raises(CriticrError, match="criticr serve"),
        RemoteIndex(server.url),
    ):
        pass


def test_another_servers_fingerprint_follows_its_hits_and_not_its_address():
    def fingerprint(contents, score):
        hit = {"document": {"contents": contents}, "score": score}
        with other_server(lambda _: (200, {"result": [[hit]]})) as at, RemoteIndex(at.url) as index:
            return index.fingerprint

    assert fingerprint("a", 0.5) == fingerprint("a", 0.5001) != fingerprint("b", 0.5)


def test_an_index_setting_is_a_url_or_a_path_and_survives_json():
    for given, kept in {"https://host/a/": "https://host/a", "a/b": Path("a/b")}.items():
        config = SearchConfig(index=given, query="a")
        assert config.index == SearchConfig(**json.loads(config.model_dump_json())).index == kept
    for bad in ("http://me:secret@host", "http://host?key=secret", "http://host:x", "ftp://host"):
        for build in (RemoteIndex, lambda url: SearchConfig(index=url, query="a")):
            with pytest.raises(CriticrError, match="URL") as caught:
                build(bad)
            assert "secret" not in str(caught.value)


def test_searching_a_server_imports_no_jax(server):
    program = (
        "import sys; from criticr_jax.retrieval.opening import open_retriever\n"
        "with open_retriever(sys.argv[1], None) as index: index.search(['a'], 1)\n"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, server.url], check=True)
