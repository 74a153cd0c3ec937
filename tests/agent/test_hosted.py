"""Servers that are not vLLM, and models that think before they reply."""

import asyncio
import json
import re

import pytest

from criticr_jax import CriticrError
from criticr_jax.agent.assembly import check_agent
from criticr_jax.agent.settings import AgentSettings
from criticr_jax.agent.tags import split_thinking
from tests.agent.conftest import QUESTIONS, llm_totals, summary_of
from tests.mock_llm import MockServer

STANDARD = {"model", "messages", "n", "top_p", "presence_penalty", "frequency_penalty"}
MISLEADING = "<satisfactory>yes</satisfactory>\nAction: finish[wrong]\nObservation: " + "hm " * 200


@pytest.fixture
def hosted():
    with MockServer(context=None) as running:
        yield running


def outcomes(trajectories):
    return {id_: (run.answer, run.verdicts) for id_, run in trajectories.items()}


def as_json(body, choice):
    if "response_format" not in body:
        return choice
    tags = dict(re.findall(r"<(\w+)>([^<]*)", choice["message"]["content"].lower()))
    keys = body["response_format"]["json_schema"]["schema"]["required"]
    return choice | {
        "message": {"content": f"```json\n{json.dumps({key: tags[key] for key in keys})}\n```"}
    }


def test_a_hosted_reasoning_model_is_sent_only_what_it_takes(collect, server, hosted, tmp_path):
    def refuse(body):
        taken = STANDARD | {"max_completion_tokens", "response_format"}
        unknown = [name for name in body if name not in taken]
        return (
            unknown and f"Unsupported parameter: '{unknown[0]}' is not supported with this model."
        )

    hosted.refusal, hosted.rewrite = refuse, as_json
    runs = collect(hosted, reasoner="hosted-model", protocol="react")
    assert outcomes(runs) == outcomes(collect(server, out="plain", protocol="react"))
    summary = summary_of(tmp_path / "out")
    assert llm_totals(summary["usage"]) == llm_totals(hosted.usage)
    # One call of each role meets each refusal, and the other questions wait for it.
    assert sum(bool(refuse(body)) for _, body in hosted.requests) == 7 + 7
    assert "hosted-model samples at its own temperature." in summary["adaptations"]
    last = {role: body for role, body in hosted.requests}
    assert last["judge"].keys() == STANDARD | {"max_completion_tokens", "response_format"}
    # It samples, so the turn after a search is written afresh.
    assert [m["role"] for m in last["reasoner"]["messages"]] == ["user", "assistant", "user"]


def test_a_refusal_of_one_prompt_costs_no_setting(collect, hosted, tmp_path):
    first = f"Question: {QUESTIONS[0]['question']}\n"
    hosted.fault = lambda _, prompt: (400, "bad temperature here") if first in prompt else None
    runs = collect(hosted, QUESTIONS[:4], reasoner="m", protocol="react", concurrency=1)
    assert [run.end_reason for run in runs.values()] == ["error", "answer", "answer", "answer"]
    assert hosted.requests[-1][1]["temperature"] == 0
    assert not summary_of(tmp_path / "out")["adaptations"]


def test_greedy_decoding_is_kept_where_temperature_and_top_p_clash(collect, hosted):
    hosted.refusal = lambda body: "top_p" in body and "Give `temperature` or `top_p`, not both."
    collect(hosted, QUESTIONS[:2], reasoner="m", protocol="react")
    assert all(body["temperature"] == 0 for _, body in hosted.requests)


def test_an_unlisted_model_is_tried_before_a_long_job(hosted):
    settings = AgentSettings(reasoner="m", reasoner_url=hosted.url, protocol="react")
    asyncio.run(check_agent(settings))
    hosted.fault = lambda *_: (404, "no model m")
    with pytest.raises(CriticrError, match="no model m"):
        asyncio.run(check_agent(settings))


def test_thinking_that_only_the_total_shows_is_given_room_and_counted(collect, hosted):
    def think(body, choice):
        cut = {"message": {"content": "<satis"}, "finish_reason": "length"}
        return cut if body["max_tokens"] == 512 else choice

    hosted.rewrite = think
    hosted.hidden_usage = lambda usage: {"total_tokens": sum(usage.values()) + 600}
    (run,) = collect(hosted, QUESTIONS[:1], reasoner="m", protocol="react").values()
    shown = hosted.usage["judge"]
    assert run.verdicts[-1] == "yes" and "error" not in run.verdicts
    assert run.usage["judge"].completion_tokens == shown["completion_tokens"] + 600 * shown["calls"]


def test_a_budget_spent_on_thinking_is_raised_once_and_then_reported(
    collect, hosted, tmp_path, caplog
):
    hosted.refusal = lambda body: (
        body["max_tokens"] < 3000 and "max_tokens or model output limit was reached"
    )
    assert collect(hosted, QUESTIONS[:1], "roomy", reasoner="m", protocol="react")["q0"].answer
    runs = collect(hosted, QUESTIONS[:1], reasoner="m", protocol="react", thinking_tokens=10)
    assert runs["q0"].end_reason == "no_action" and "1 of 1 questions ended with no" in caplog.text
    assert "raise --thinking-tokens" in summary_of(tmp_path / "out")["adaptations"][1]


def test_thinking_that_an_unseen_template_opens_is_no_verdict(collect, server, hosted):
    hosted.thinking = "Perhaps <satisfactory>yes</satisfactory>. Wait.</think>"
    runs = collect(server, critic="m", critic_url=hosted.url)
    assert outcomes(runs) == outcomes(collect(server, out="plain"))


def test_a_vllm_without_structured_outputs_still_judges(collect, server, tmp_path):
    expected = outcomes(collect(server, out="structured"))
    server.refusal = lambda body: body.keys() & {"structured_outputs", "response_format"} and "No."
    assert outcomes(collect(server)) == expected
    assert server.requests[-1][1]["repetition_penalty"] == 1
    assert "structured_outputs, response_format" in summary_of(tmp_path / "out")["adaptations"][0]


@pytest.mark.parametrize("where", ["inline", "reasoning", "reasoning_content", "hidden"])
def test_what_a_model_thinks_never_acts(collect, server, llm, where):
    def take_apart(body, choice):
        thinking, reply = split_thinking(choice["message"]["content"])
        apart = {} if where == "hidden" else {where: thinking}
        return choice | {"message": {"content": reply or None} | apart}

    with MockServer(llm) as thinker:
        # A server that hides the thinking does not look for stop strings in it.
        thinker.thinking = f"<think>{'hm ' * 200 if where == 'hidden' else MISLEADING}</think>"
        if where != "inline":
            thinker.rewrite = take_apart
        runs = collect(thinker, QUESTIONS[:8], protocol="react", concurrency=2)
    assert outcomes(runs) == outcomes(collect(server, QUESTIONS[:8], "plain", protocol="react"))
    last = {role: body for role, body in thinker.requests}
    assert last["judge"]["max_tokens"] == 512 + 4096 and "stop" not in last["judge"]
    assert ("structured_outputs" in last["judge"]) == (where != "inline")
    assert not any("hm hm" in json.dumps(body) for _, body in thinker.requests)


def test_request_options_reach_their_role_alone(collect, server):
    collect(server, QUESTIONS[:2], critic_options={"reasoning_effort": "low", "top_p": 0.5})
    for role, body in server.requests:
        expected = ("low", 0.5) if role in ("judge", "refiner") else (None, 1)
        assert (body.get("reasoning_effort"), body["top_p"]) == expected
    with pytest.raises(CriticrError, match="critic_options was"):
        collect(server, QUESTIONS[:2])
    with pytest.raises(CriticrError, match="stream cannot be set"):
        collect(server, reasoner_options={"stream": True})
