import collections

import pytest

import criticr_jax
from criticr_jax.data.folders import open_folder
from criticr_jax.data.trajectory_files import read_trajectories
from tests import tiny
from tests.mock_llm import MockServer

QUESTIONS = tiny.question_rows(24)


@pytest.fixture
def server(llm):
    with MockServer(llm) as running:
        yield running


@pytest.fixture(scope="session")
def bm25(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("bm25")
    criticr_jax.index(kind="bm25", corpus=corpus, out=out)
    return out


@pytest.fixture
def collect(bm25, llm, tmp_path, monkeypatch):
    monkeypatch.setattr("criticr_jax.agent.replica_pool.FIRST_PAUSE", 0.001)
    monkeypatch.setattr("criticr_jax.agent.replica.SECONDS_BEFORE_PROBES", (0, 0.01, 0.01))

    def run(server, rows=QUESTIONS, out="out", **settings):
        questions = tiny.write_lines(tmp_path / "questions.jsonl", rows)
        defaults = {"reasoner": llm, "reasoner_url": server and server.url, "index": bm25}
        criticr_jax.collect(
            questions=questions, out=tmp_path / out, precision="float32", **defaults | settings
        )
        return {trajectory.id: trajectory for trajectory in read_trajectories([tmp_path / out])}

    return run


def transcripts(trajectories):
    return {id_: (t.transcript, t.answer, t.verdicts) for id_, t in trajectories.items()}


def summary_of(folder):
    return open_folder(folder, "trajectories").result


def llm_totals(usage):
    """Calls and tokens over all LLM roles, from a summary or a mock server's log."""
    totals = collections.Counter()
    for role, counts in usage.items():
        totals.update({} if role == "retriever" else dict(counts))
    del totals["retries"]
    return totals
