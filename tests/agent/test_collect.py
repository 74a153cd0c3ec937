import asyncio
import collections
import logging
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.agent import assembly
from criticr_jax.data.folders import open_folder
from criticr_jax.data.trajectory_files import read_trajectories
from criticr_jax.retrieval.serving import serve_in_background
from tests import processes, tiny
from tests.agent.conftest import QUESTIONS, llm_totals, transcripts
from tests.mock_llm import MockServer

RELEASED = Path(__file__).parent / "release_0_1_0"


def test_shards_make_one_run_and_resume_as_another_number_of_shards(
    collect, server, bm25, llm, tmp_path
):
    expected, out = transcripts(collect(server, out="whole")), tmp_path / "out"
    settings = {"questions": tmp_path / "questions.jsonl", "index": bm25, "out": out}
    settings |= {"reasoner": llm, "reasoner_url": server.url, "precision": "float32", "retries": 0}
    failing = f"Question: {QUESTIONS[4]['question']}"
    server.fault = lambda _, prompt: (400, {}) if failing in prompt else None
    assert criticr_jax.collect(**settings, shard="0/2")["incomplete_questions"] == 1
    with pytest.raises(CriticrError, match="unfinished"):
        list(read_trajectories([out]))
    with (out / "trajectories-0-of-2.jsonl").open("ab") as killed:
        killed.write(b'{"format_ver')

    server.fault, server.requests = lambda *_: None, []
    summaries = [criticr_jax.collect(**settings, shard=f"{shard}/3") for shard in (2, 0, 1)]
    assert [summary["questions"] for summary in summaries] == [8, 8, 24]
    whole = open_folder(tmp_path / "whole", "trajectories").result
    spent = llm_totals(summaries[2].pop("usage")) + llm_totals(whole.pop("usage"))
    assert spent == llm_totals(server.usage)
    assert summaries[2] == whole
    assert transcripts({t.id: t for t in read_trajectories([out])}) == expected
    assert sum(body.get("prompt", "").endswith("[assistant]") for _, body in server.requests) == 13


def test_every_sampling_setting_is_sent_and_recorded(collect, server, tmp_path):
    collect(server, QUESTIONS[:6], critic_tokens=77)
    recorded = open_folder(tmp_path / "out", "trajectories").inputs
    for role, body in server.requests:
        # A turn's budget covers the trace that it goes on from.
        begun = body.get("prompt", "").partition("</information>\n\n")[2]
        assert body["max_tokens"] == {"reasoner": 2048 - len(begun), "trace": 1024}.get(role, 77)
        assert (body["temperature"], body["top_p"], body["repetition_penalty"]) == (0, 1, 1)
        assert recorded["sampling"].items() <= body.items()
        if "prompt" in body:
            assert body["prompt"].startswith("<s>[user]") and body["add_special_tokens"] is False


def test_a_server_that_drops_stop_strings_gives_the_same_transcripts(collect, server, llm):
    with MockServer(llm, keep_stop=False) as dropping:
        expected = transcripts(collect(server))
        assert transcripts(collect(dropping, out="dropped")) == expected
        dropping.rewrite = lambda body, choice: choice | {"stop_reason": body.get("stop", [0])[0]}
        assert transcripts(collect(dropping, out="named")) == expected


def test_a_prompt_that_cannot_fit_ends_its_question_alone_and_is_never_sent(collect, llm):
    long = {"id": "long", "question": "w1 " * 1000 + "w2", "answer": "w2"}
    with MockServer(llm, context=4096) as server:
        trajectories = collect(server, [long, *QUESTIONS[:3]])
    assert trajectories.pop("long").end_reason == "context_limit"
    assert {t.end_reason for t in trajectories.values()} == {"answer"}
    assert all(
        len(body.get("prompt", "")) + body["max_tokens"] <= 4096 for _, body in server.requests
    )


def test_a_context_length_error_is_not_retried(collect, server):
    refusal = 400, {"error": {"message": "This model's maximum context length is 9 tokens."}}
    server.fault = lambda role, prompt: refusal if QUESTIONS[0]["question"] in prompt else None
    refused = collect(server, QUESTIONS[:2])["q0"]
    assert (refused.end_reason, refused.usage["reasoner"].calls) == ("context_limit", 1)


def test_questions_that_fail_on_a_live_server_are_recorded_and_run_again(collect, server, tmp_path):
    failing = [row["question"] for row in QUESTIONS[2:]]
    server.fault = lambda _, prompt: (500, {}) if any(text in prompt for text in failing) else None
    for _ in range(2):
        ends = collections.Counter(t.end_reason for t in collect(server, retries=0).values())
        assert ends == {"answer": 2, "error": 22}
    server.fault = lambda *_: None
    assert not collect(server, retry_failed=False)["q5"].answer
    assert all(trajectory.answer for trajectory in collect(server).values())


def test_settings_under_which_every_question_fails_stop_early_and_can_be_changed(collect, llm):
    with MockServer(llm, context=2100) as server:
        with pytest.raises(CriticrError, match=r"None of 24 questions fits.*--reasoner-tokens"):
            collect(server)
        server.fault = lambda role, _: (400, "no chat here") if role == "judge" else None
        with pytest.raises(CriticrError, match=r"All 8 questions so far failed.*no chat here"):
            collect(server, reasoner_tokens=99, trace_tokens=99, concurrency=2)
        assert len(collect(server, reasoner_tokens=99, critic="none")) == 24


def test_each_key_reaches_its_own_server_and_no_file(collect, server, llm, tmp_path, monkeypatch):
    monkeypatch.setenv("CRITICR_API_KEY", "key-one")
    monkeypatch.setenv("CRITICR_CRITIC_API_KEY", "key-two")
    with MockServer(llm) as critic:
        critic.fault = lambda _, prompt: (
            (400, "bad key-two") if QUESTIONS[0]["question"] in prompt else None
        )
        assert "bad [key]" in collect(server, QUESTIONS[:3], critic_url=critic.url)["q0"].error
    assert (server.keys, critic.keys) == ({"Bearer key-one"}, {"Bearer key-two"})
    assert not any(b"key-" in path.read_bytes() for path in (tmp_path / "out").iterdir())


def test_a_server_that_cannot_serve_is_refused_before_any_question(
    collect, server, llm, monkeypatch
):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(CriticrError, match=r"unreachable.*vllm serve"):
            collect(None, reasoner_url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
    with pytest.raises(CriticrError, match="ends in /v1"):
        collect(None, reasoner_url=server.url.removesuffix("/v1"))
    with pytest.raises(CriticrError, match="does not serve other"):
        collect(server, reasoner="other")
    with (
        MockServer(llm, context=2048) as small,
        pytest.raises(CriticrError, match="--reasoner-tokens"),
    ):
        collect(small)
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(CriticrError, match="needs vLLM"):
        collect(None)
    assert not server.requests


def test_collect_works_inside_a_notebooks_event_loop(collect, server):
    async def cell():
        return collect(server, QUESTIONS[:2])

    assert len(asyncio.run(cell())) == 2


def test_importing_the_package_or_the_driver_loads_no_jax():
    modules = f"criticr_jax.cli, criticr_jax.pipeline, criticr_jax.collecting, {assembly.__name__}"
    heavy = {"jax", "torch", "vllm", "transformers"}
    code = f"import sys, {modules}; print({heavy} & set(sys.modules))"
    assert processes.python(code) == "set()\n"


@pytest.mark.parametrize(
    ("users", "expected"),
    [
        ({}, "cpu 0.1"),
        ({"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, "cuda .5"),
    ],
)
def test_jax_leaves_room_for_the_llm_unless_the_user_chose(monkeypatch, users, expected):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    for name, value in users.items():
        monkeypatch.setenv(name, value)
    code = """if True:
        import jax, os
        from criticr_jax.models.runtime import leave_room_for_llm
        leave_room_for_llm(on_cpu=True, memory_fraction=0.1)
        print(jax.config.jax_platforms, os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"])"""
    assert processes.python(code).strip() == expected


def test_a_folder_of_the_first_release_resumes(server, llm, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    shutil.copytree(llm, "llm")
    stored = list(read_trajectories([Path("out/trajectories.jsonl")]))
    server.models = ["llm"]
    summary = criticr_jax.collect(
        questions="questions.jsonl",
        index="index",
        out="out",
        reasoner="llm",
        reasoner_url=server.url,
    )
    assert (len(stored), summary["end_reasons"]) == (2, {"answer": 4})
    assert list(read_trajectories([Path("out")]))[:2] == stored
    assert sum(body.get("prompt", "").endswith("[assistant]") for _, body in server.requests) == 2


def test_a_served_index_gives_what_its_folder_does(collect, server, index):
    with serve_in_background(index, precision="float32") as url:
        remote = collect(server, QUESTIONS[:6], index=url, out="remote")
    assert transcripts(remote) == transcripts(collect(server, QUESTIONS[:6], index=index))


def test_progress_gives_rates_acceptance_and_time_left(collect, server, monkeypatch, caplog):
    monkeypatch.setattr("criticr_jax.data.progress._SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level(logging.INFO, "criticr_jax"):
        verdicts = [word for run in collect(server).values() for word in run.verdicts]
    share = f"{verdicts.count('yes') / len(verdicts):.0%}"
    rates = r"[\d,.]+ questions/s, [\d,]+ tokens/s"
    assert re.search(f"24 of 24, 0:00:00 left. {rates}, {share} accepted", caplog.text)


def test_show_lays_out_a_trajectory_while_its_folder_is_being_written(collect, server, tmp_path):
    hostile = {"id": 7, "question": "w1 \x1b[31m [bold]w3", "answer": "w3"}
    trajectory, out = collect(server, [QUESTIONS[0], hostile])["7"], tmp_path / "out"
    tiny.edit_json(out / "criticr.json", result=None)
    with (out / "trajectories.jsonl").open("ab") as writing:
        writing.write(b'{"format_ver')
    printed = processes.criticr("show", out, 7).stdout
    found = trajectory.searches[0].committed_passages[0]
    parts = "[bold]w3", "Critic: no. why", "Attempt 2 (committed)", f"[{found.id}]", "Critic: yes"
    assert re.search(".*".join(map(re.escape, parts)), printed, re.DOTALL) and "\x1b" not in printed
    assert criticr_jax.show(trajectories=out, id="questions/7") == trajectory.model_dump(
        mode="json"
    )
    with pytest.raises(CriticrError, match=r"no such trajectory.*q0"):
        criticr_jax.show(trajectories=out, id="q9")
