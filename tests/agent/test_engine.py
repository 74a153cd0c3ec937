"""The offline engine, with a stand-in for vLLM. `tests/test_vllm.py` runs the real one."""

import asyncio
import importlib.machinery
import os
import shutil
import sys
import types

import pytest
import transformers

from criticr_jax import CriticrError
from tests import mock_llm
from tests.agent.conftest import QUESTIONS, transcripts


@pytest.fixture
def engines(monkeypatch, llm):
    """Plays the mock server's script. Lists the engines that were started."""
    tokenizer, started = transformers.AutoTokenizer.from_pretrained(llm), []

    class Engine:
        model_config = types.SimpleNamespace(max_model_len=8192)

        def __init__(self, arguments):
            self.arguments, self.requests, self.running = arguments, [], True
            self.errored = arguments.get("dies")
            self.devices = os.environ.get("CUDA_VISIBLE_DEVICES")
            assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"
            started.append(self)

        async def generate(self, prompt, sampling, request_id):
            text = tokenizer.decode(prompt["prompt_token_ids"])
            self.requests.append((text, sampling.get("structured_outputs")))
            if self.arguments.get("dies"):
                raise RuntimeError("EngineCore died")
            if self.arguments.get("refuses", "no text") in text:
                raise ValueError("a bad request")
            if self.arguments.get("holds", "no text") in text and len(self.requests) == 1:
                await self.others_are_done()
            text = text.removesuffix("[assistant]" * ("<search>" not in text))
            _, text, ending = mock_llm.generate(
                text, sampling["max_tokens"], sampling.get("stop", ())
            )
            output = types.SimpleNamespace(text=text, token_ids=text, finish_reason=ending)
            if sampling.get("logprobs") == 0:
                output.logprobs = [
                    {c: types.SimpleNamespace(decoded_token=c, logprob=mock_llm.log_probability(c))}
                    for c in text
                ]
            yield types.SimpleNamespace(outputs=[output])

        async def others_are_done(self):
            while sum(text.endswith("</think>") for text, _ in self.requests) < 23:
                await asyncio.sleep(0.01)

        def shutdown(self):
            self.running = False

    vllm = types.SimpleNamespace(
        __spec__=importlib.machinery.ModuleSpec("vllm", None),
        AsyncEngineArgs=dict,
        SamplingParams=dict,
        AsyncLLMEngine=types.SimpleNamespace(from_engine_args=Engine),
        sampling_params=types.SimpleNamespace(
            RequestOutputKind=types.SimpleNamespace(FINAL_ONLY=2), StructuredOutputsParams=dict
        ),
    )
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    return started


def test_one_offline_engine_serves_both_roles_with_the_servers_prompts(collect, server, engines):
    assert transcripts(collect(None, out="offline")) == transcripts(collect(server))
    (engine,) = engines
    served = [
        (
            body.get("prompt") or f"<s>[user]{body['messages'][0]['content']}[assistant]",
            body.get("structured_outputs"),
        )
        for _, body in server.requests
    ]
    assert sorted(engine.requests, key=repr) == sorted(served, key=repr) and not engine.running


def test_the_engine_gives_the_servers_probes(collect, server, engines):
    offline, served = (
        collect(back_end, QUESTIONS[:3], out=str(bool(back_end)), critic="none", probe=True)
        for back_end in (None, server)
    )
    for id_, run in served.items():
        ours, theirs = ([(p.answer, p.confidence) for p in r.probes] for r in (offline[id_], run))
        assert ours == theirs and all(confidence for _, confidence in ours)


def test_no_question_waits_for_a_slow_one(collect, engines):
    options = {"holds": QUESTIONS[0]["question"]}
    runs = collect(None, engine_options=options, concurrency=4, request_seconds=20)
    assert runs["q0"].answer and list(runs)[-1] == "q0"


def test_a_request_that_the_engine_refuses_fails_its_question_alone(collect, engines):
    runs = collect(None, QUESTIONS[:2], engine_options={"refuses": QUESTIONS[0]["question"]})
    assert "a bad request" in runs["q0"].error and runs["q1"].answer


def test_a_dead_engine_stops_the_run_and_records_no_question(collect, engines, tmp_path):
    with pytest.raises(CriticrError, match="EngineCore died"):
        collect(None, engine_options={"dies": True})
    assert not list(tmp_path.glob("out/traj*.jsonl")) and not engines[0].running


@pytest.mark.parametrize(
    ("visible", "settings", "expected"),
    [
        ("4,5", {}, [("4", None, None), ("5", None, None)]),
        ("4", {}, [("4", None, 0.45), ("4", None, 0.45)]),
        (
            "0,1,2,3,4",
            {"critic_engine_options": {"tensor_parallel_size": 4}},
            [("0", None, None), ("1,2,3,4", 4, None)],
        ),
        ("0,1,2", {"critic_devices": "0,1"}, [("2", None, None), ("0,1", 2, None)]),
        (
            "6,7",
            {"reasoner_devices": 0, "critic_devices": "1,2"},
            [("0", None, None), ("1,2", 2, None)],
        ),
    ],
)
def test_two_models_get_their_own_cards_or_share_memory(
    collect, engines, llm, tmp_path, monkeypatch, visible, settings, expected
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    critic = str(shutil.copytree(llm, tmp_path / "critic"))
    collect(None, QUESTIONS[:2], critic=critic, **settings)
    names = "tensor_parallel_size", "gpu_memory_utilization"
    assert [(e.devices, *map(e.arguments.get, names)) for e in engines] == expected
    assert [{form is None for _, form in e.requests} for e in engines] == [{True}, {False}]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible
