import importlib
import json
import os

import jax
import pytest

from criticr_jax.data.hub_timeouts import limit_hub_timeouts
from tests import tiny
from tests.manual import ROOT

jax.config.update("jax_num_cpu_devices", 8)
# PyTorch shares the GPU in the GPU tests.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# sentence-transformers and transformers download the models that tests compare with.
limit_hub_timeouts()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny random BERT as a sentence-transformers folder, with dropout 0.1."""
    return tiny.write_embedder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    rows = [{"id": f"p{row}", "contents": text} for row, text in enumerate(tiny.texts(300))]
    return tiny.write_lines(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", rows)


@pytest.fixture(scope="session")
def passages(corpus):
    return [json.loads(line)["contents"] for line in corpus.read_text().splitlines()]


@pytest.fixture(scope="session")
def index(model, corpus, tmp_path_factory):
    import criticr_jax

    out = tmp_path_factory.mktemp("index")
    criticr_jax.index(model=model, corpus=corpus, out=out, precision="float32")
    return out


@pytest.fixture(scope="session")
def llm(tmp_path_factory):
    """A folder with a chat tokeniser, whose path is the mock server's model name."""
    return str(tiny.write_chat_tokenizer(tmp_path_factory.mktemp("llm")))


@pytest.fixture
def tool(monkeypatch):
    """Imports a module of tools/ by name."""
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module
