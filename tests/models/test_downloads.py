"""Downloads through the real hub client, from a hub on loopback."""

import hashlib
import json
import os
import urllib.parse
from pathlib import Path

import pytest

from tests import processes
from tests.loopback import Handler, LoopbackServer

COMMIT = "c0ffee00" * 5
VARIABLES = "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"
DOWNLOAD_MODEL = """if True:
    from criticr_jax.models.hub import find_model
    print(find_model("owner/model", weights=False))"""


@pytest.fixture
def serve_model(tmp_path, monkeypatch):
    """Returns a function that makes a server for a directory, and points child processes at it."""

    def make_server(directory):
        paths = (path for path in directory.rglob("*") if path.is_file())
        files = {str(path.relative_to(directory)): path.read_bytes() for path in paths}
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        info = {"id": "owner/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}

        # HTTP/1.0: every request opens a connection, which is where a timeout can overflow.
        class HubHandler(Handler):
            def find_body(self):
                path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
                if "/resolve/" in path:
                    return files.get(path.split("/", 5)[5])
                if path.endswith("additional_chat_templates"):
                    return None
                return json.dumps(tree if "/tree/" in path else info).encode()

            def do_HEAD(self):
                body = self.find_body()
                self.send_response(404 if body is None else 200)
                if body is None:
                    self.send_header("X-Error-Code", "EntryNotFound")
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
                self.send_header("Content-Length", str(len(body or b"")))
                self.end_headers()

            def do_GET(self):
                self.do_HEAD()
                self.wfile.write(self.find_body() or b"")

        server = LoopbackServer(HubHandler)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        return server

    return make_server


@pytest.mark.parametrize(
    ("timeout", "first_import"),
    [
        *((timeout, "") for timeout in ("1500000000", "inf", "2.5", "-1", "0", "")),
        ("1500000000", "import huggingface_hub.file_download"),
    ],
)
def test_model_downloads_with_any_timeout(timeout, first_import, model, serve_model, monkeypatch):
    for name in VARIABLES:
        monkeypatch.setenv(name, timeout)
    with serve_model(model):
        snapshot = processes.python(f"{first_import}\n{DOWNLOAD_MODEL}").strip()
    assert Path(snapshot, "config.json").read_bytes() == (model / "config.json").read_bytes()
    assert snapshot.endswith(COMMIT)


def test_chat_tokenizer_downloads_with_a_very_long_timeout(llm, serve_model, monkeypatch):
    for name in VARIABLES:
        monkeypatch.setenv(name, "1500000000")
    code = """if True:
        import sys
        from criticr_jax.agent.prompt_format import PromptFormat
        print([PromptFormat(name).token_ids("abc") for name in sys.argv[1:]])"""
    with serve_model(Path(llm)):
        downloaded, local = json.loads(processes.python(code, "owner/model", llm))
    assert downloaded == local


def test_timeout_that_is_not_a_number_is_reported_by_name():
    environment = os.environ | {"HF_HUB_ETAG_TIMEOUT": "soon", "HF_HUB_OFFLINE": "1"}
    flags = "--model", "owner/model", "--json"
    done = processes.criticr("doctor", *flags, env=environment, status=1)
    assert "HF_HUB_ETAG_TIMEOUT must be a number of seconds, got 'soon'" in done.stdout
