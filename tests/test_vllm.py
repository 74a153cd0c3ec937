"""Run with `pytest -m vllm`. CRITICR_VLLM_PYTHON names an interpreter with vLLM and criticr_jax.

The model is too small to reason, so a template of examples makes it search. That proves the
wiring, and nothing about quality.
"""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request

import huggingface_hub
import numpy as np
import pytest

import criticr_jax
from criticr_jax.agent.critic import LlmCritic
from criticr_jax.agent.dialect import Dialect
from criticr_jax.agent.language_model import Call, Sampling
from criticr_jax.agent.question_writer import write_question
from criticr_jax.agent.roles import ContextLimit, Episode
from criticr_jax.agent.server import connect
from criticr_jax.agent.settings import AgentSettings
from criticr_jax.data.retriever import Hit
from criticr_jax.data.trajectories import Search, Transcript
from criticr_jax.data.trajectory_files import read_trajectories
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.settings import ModelSettings
from tests import processes, tiny

pytestmark = pytest.mark.vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHON = os.environ.get("CRITICR_VLLM_PYTHON", sys.executable)
COUNTRIES = ["Spain", "Japan", "Peru", "Kenya", "Norway", "Egypt", "India", "Chile"]


@pytest.fixture(autouse=True, scope="module")
def small_and_private():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "2")
        patch.setenv("VLLM_NO_USAGE_STATS", "1")
        patch.setenv("VLLM_HOST_IP", "127.0.0.1")
        yield


@pytest.fixture(scope="module")
def url(small_and_private):
    port = processes.free_port()
    options = (
        f"--host 127.0.0.1 --port {port} --dtype bfloat16 --enforce-eager --max-model-len 2048"
    )
    # What `vllm serve` runs. That command fails in the CPU build, whose package has another name.
    command = [PYTHON, "-m", "vllm.entrypoints.openai.api_server", "--model", MODEL]
    with subprocess.Popen([*command, *options.split()]) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                    break
                time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def with_model(url, work, **changes):
    """Runs `work(model, settings, call)` with the served critic."""
    settings = AgentSettings(reasoner=MODEL, reasoner_url=url, **changes)
    episode = Episode("Where is Paris?", Transcript(), [Search(query="Paris", attempts=[])])

    async def run():
        async with connect(settings.endpoints["critic"], settings) as model:
            return await work(model, settings, Call(episode, "judge"))

    return asyncio.run(run())


def counted_by(url):
    """The server's own totals of prompt and new tokens."""
    with urllib.request.urlopen(url.removesuffix("v1") + "metrics") as reply:
        lines = reply.read().decode().splitlines()
    names = "vllm:prompt_tokens_total{", "vllm:generation_tokens_total{"
    return [sum(float(row.split()[-1]) for row in lines if row.startswith(name)) for name in names]


def test_the_servers_stop_strings_limits_and_errors_are_as_assumed(url):
    async def check(model, _, call):
        counting = Sampling(max_tokens=20, temperature=0, stop=(" 6",))
        stopped = await model.complete("1, 2, 3,", counting, call)
        assert (stopped.text, stopped.stopped) == (" 4, 5, 6", True)
        assert call.usage.prompt_tokens == len(model.format.token_ids("1, 2, 3,"))
        assert not (
            await model.complete("1, 2, 3,", Sampling(max_tokens=2, temperature=0), call)
        ).stopped
        # With no tokeniser of our own, the server's refusal is what tells.
        model.format = None
        for prompt in ("a " * 3000, "a" * 10**6):
            with pytest.raises(ContextLimit):
                await model.complete(prompt, counting, call)
        assert call.usage.retries == 0

    with_model(url, check)


def test_log_probabilities_come_for_each_token_through_the_stop_string(url):
    body = {"model": MODEL, "prompt": "1, 2, 3,", "temperature": 0, "stop": [" 5"], "logprobs": 0}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        (choice,) = json.load(reply)["choices"]
    assert (choice["text"], "".join(choice["logprobs"]["tokens"])) == (" 4,", " 4, 5")
    assert all(-5 < value < 0 for value in choice["logprobs"]["token_logprobs"])


@pytest.mark.parametrize("refused", [(), ("include_stop_str_in_output",), ("structured_outputs",)])
def test_a_weak_model_gives_a_verdict_as_tags_or_json(url, refused):
    async def judge(model, settings, call):
        model._dialect = Dialect(is_vllm=True, refused=refused)
        passages = [Hit("1", 0, "Paris\nParis is in France.")]
        return await LlmCritic(model, settings).judge(call.episode, "Paris", passages, None)

    assert with_model(url, judge).verdict in ("yes", "no")


def test_a_real_vllm_plays_both_roles_through_both_back_ends(url, index, tmp_path):
    examples = "".join(
        f"What is the capital of {country}?<|im_end|>\n<|im_start|>assistant\n"
        f"<search>capital of {country}</search><|im_end|>\n<|im_start|>user\n"
        for country in ("France", "Italy", "Canada", "Ghana")
    )
    (template := tmp_path / "template.txt").write_text(examples + "{question}")
    rows = [{"question": f"What is the capital of {name}?", "answer": "?"} for name in COUNTRIES]
    questions = tiny.write_lines(tmp_path / "questions.jsonl", rows)

    def collect(name, *flags):
        inputs = ["--questions", questions, "--index", index, "--prompt-template", template]
        limits = "--context-tokens 2048 --reasoner-tokens 32 --trace-tokens 24 --critic-tokens 24"
        options = ["--reasoner", MODEL, "--max-searches", "2", "--json", *limits.split(), *flags]
        options += ["--probe", "--probe-tokens", "12"]
        command = [PYTHON, "-m", "criticr_jax", "collect", "--out", tmp_path / name]
        printed = subprocess.check_output([*command, *inputs, *options], timeout=900)
        summary = json.loads(printed)
        assert (summary["incomplete_questions"], summary["adaptations"]) == (0, [])
        # Held to its form, even this model always gives a verdict.
        assert "error" not in summary["verdicts"]
        return sorted(read_trajectories([tmp_path / name]), key=lambda run: run.id)

    before = counted_by(url)
    served = collect("served", "--reasoner-url", url)
    usage = [counts for run in served for counts in run.usage.values()]
    read, written = (now - then for now, then in zip(counted_by(url), before, strict=True))
    assert read == sum(counts.prompt_tokens for counts in usage)
    assert written == sum(counts.completion_tokens for counts in usage)
    # A copy counts as another model, and gets an engine of its own.
    files = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    critic = shutil.copytree(files, tmp_path / "critic")
    options = "{dtype: bfloat16, enforce_eager: true}"
    offline = collect("offline", "--engine-options", options, "--critic", critic)

    opening = [(a.probes[0], b.probes[0]) for a, b in zip(served, offline, strict=True)]
    gaps = [a.confidence - b.confidence for a, b in opening if a.answer and a.answer == b.answer]
    assert gaps and max(map(abs, gaps)) < 0.1
    for country, *runs in zip(COUNTRIES, served, offline, strict=True):
        for run in runs:
            assert country in run.searches[0].query
            assert run.transcript.turns[0].text.endswith("</search>")
            assert all(run.usage[role].completion_tokens for role in ("reasoner", "trace", "judge"))
            assert run.is_probed and all(-10 < p.confidence < 0 for p in run.probes if p.answer)
        # vLLM's own count of the server's prompt equals the tokens that we gave the engine.
        first_traces = [run.searches[0].attempts[0].usage["trace"] for run in runs]
        assert first_traces[0].prompt_tokens == first_traces[1].prompt_tokens


def test_a_weak_model_writes_questions_in_form_and_doctor_reaches_it(url):
    rows = [{"text": f"The capital of {name} is {name}ville."} for name in COUNTRIES]
    llm = {"reasoner": MODEL, "reasoner_url": url}
    assert criticr_jax.doctor(**llm, reasoner_tokens=32, trace_tokens=32)["problems"] == 0

    async def write(model, settings, _):
        return await asyncio.gather(*(write_question(model, settings, r["text"]) for r in rows))

    replies = with_model(url, write, reasoner_tokens=128)
    assert sum(map(all, replies)) > len(rows) / 2, replies


def test_the_pooling_runner_gives_an_exports_vectors(tmp_path):
    pairs, texts = tiny.write_lines(tmp_path / "p.jsonl", tiny.pair_rows(4)), COUNTRIES
    base = "sentence-transformers/all-MiniLM-L6-v2"
    criticr_jax.train(model=base, pairs=pairs, learning_rate=1e-3, out=tmp_path / "training")
    criticr_jax.export(checkpoint=tmp_path / "training", out=tmp_path / "model")
    (tmp_path / "embed.py").write_text(
        """if __name__ == "__main__":
        import numpy, sys, vllm
        llm = vllm.LLM("model", runner="pooling", dtype="float32", enforce_eager=True)
        numpy.save("vectors.npy", [out.outputs.embedding for out in llm.embed(sys.argv[1:])])"""
    )
    # The CPU build can abort as its process exits, so the file tells and not the status.
    subprocess.run([PYTHON, "embed.py", *texts], cwd=tmp_path, timeout=600)
    trained, before = (
        Embedder(ModelSettings(model=model, precision="float32")).embed(texts, "passage")
        for model in (tmp_path / "model", base)
    )
    np.testing.assert_allclose(np.load(tmp_path / "vectors.npy"), trained, atol=1e-4)
    assert np.abs(trained - before).max() > 1e-2
