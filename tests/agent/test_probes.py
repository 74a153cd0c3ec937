import json
import statistics

import pytest

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.agent.confidence import Token, mean_log_probability
from criticr_jax.agent.protocols import PROTOCOLS, SEARCH_R1
from criticr_jax.data.trajectory_files import read_trajectories
from tests import mock_llm, tiny
from tests.agent.conftest import QUESTIONS, llm_totals, summary_of, transcripts
from tests.mock_llm import MockServer

FEW = QUESTIONS[:6]


def found(run):
    return [(probe.iteration, probe.answer, probe.confidence) for probe in run.probes]


@pytest.mark.parametrize(
    ("protocol", "turn", "expected"),
    [
        (
            "search-r1",
            "<think>a</think>b</think><search>q</search>",
            "<think>a</think>\n\n<answer>",
        ),
        ("search-r1", "<think>a</think> so <answer>x</answer>", "<think>a</think> so <answer>"),
        ("search-r1", "<think>never closed <search>q</search>", "\n\n<answer>"),
        ("r1-searcher", "a. \n<|begin_of_query|>q<|end_of_query|>", "a.</think>\n\n<answer>"),
        ("r1-searcher", "a</think>\n<answer>x</answer>", "a</think>\n<answer>"),
        ("r1-searcher", "cut off ", "cut off</think>\n\n<answer>"),
        ("react", "<think>hm</think>Thought: a\n**Action:** search[q]", "Thought: a"),
    ],
)
def test_a_probe_cuts_the_turn_after_its_thought(protocol, turn, expected):
    assert PROTOCOLS[protocol].probe_text(turn) == expected


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([(" New", -1), (" York", -3), (" </", -9), ("answer", -9), (">", -9)], -2),
        ([("cut", -1), (" off", -2)], -1.5),
        ([("</answer>", -1)], None),
        ([], None),
        *[
            ([("a", -1), ("b", bad)], None)
            for bad in (None, -9999.0, float("nan"), -float("inf"), "x")
        ],
    ],
)
def test_confidence_is_the_mean_over_the_tokens_before_the_tag(tokens, expected):
    tokens = [Token(*token) for token in tokens]
    assert mean_log_probability(tokens, SEARCH_R1.locate_probed) == expected


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_probes_change_no_transcript_are_counted_and_can_be_made_later(
    collect, server, llm, tmp_path, protocol
):
    probed = collect(server, FEW, protocol=protocol, probe=True, sampling_temperature=0.5)
    usage = summary_of(tmp_path / "out")["usage"]
    assert llm_totals(usage) == llm_totals(server.usage)
    assert usage["probe"] == {"retries": 0, **server.usage["probe"]}
    assert {body["temperature"] for role, body in server.requests if role == "probe"} == {0}
    plain = collect(server, FEW, out="plain", protocol=protocol, sampling_temperature=0.5)
    assert transcripts(probed) == transcripts(plain)
    for run in probed.values():
        for seen, (iteration, answer, confidence) in enumerate(found(run)):
            written = f"seen {seen}" if protocol == "react" else f" seen {seen}"
            assert (iteration, answer) == (seen, f"seen {seen}")
            assert confidence == pytest.approx(
                statistics.mean(map(mock_llm.log_probability, written))
            )
        assert len(run.probes) == 2

    later = {"trajectories": tmp_path / "plain", "reasoner": llm, "reasoner_url": server.url}
    assert criticr_jax.probe(**later, out=tmp_path / "later")["usage"] == {"probe": usage["probe"]}
    assert {run.id: run for run in read_trajectories([tmp_path / "later"])} == probed


@pytest.mark.parametrize("stand_in", [None, float("nan"), -9999])
def test_unusable_log_probabilities_are_missing_in_strict_json(
    collect, server, tmp_path, caplog, stand_in
):
    def spoil(_, choice):
        if logprobs := choice.get("logprobs"):
            logprobs["token_logprobs"][2] = stand_in
        return choice

    server.rewrite = spoil
    collect(server, FEW[:1], probe=True)
    assert "2 of 2 probes' answers came with no usable log-probabilities" in caplog.text
    line = json.loads((tmp_path / "out/trajectories.jsonl").read_text(), parse_constant=pytest.fail)
    assert [(p["answer"], p["confidence"]) for p in line["probes"]] == [
        ("seen 0", None),
        ("seen 1", None),
    ]


@pytest.mark.parametrize("status", [400, 403])
def test_a_host_that_refuses_log_probabilities_still_gives_answers(collect, tmp_path, status):
    with MockServer(context=None) as hosted:
        refusal = status, {"error": "You are not allowed to request logprobs"}
        hosted.fault = lambda *_: refusal if "logprobs" in hosted.requests[-1][1] else None
        runs = collect(hosted, FEW, reasoner="m", protocol="react", probe=True, concurrency=1)
    assert all(found(run) == [(0, "seen 0", None), (1, "seen 1", None)] for run in runs.values())
    assert sum("logprobs" in body for _, body in hosted.requests) == 1
    assert "no confidence" in summary_of(tmp_path / "out")["adaptations"][0]


def test_a_failed_probe_keeps_its_trajectory_and_is_made_again(collect, server, llm, tmp_path):
    plain = collect(server, FEW, critic="none")
    settings = {"trajectories": tmp_path / "out", "out": tmp_path / "probed", "retries": 0}
    settings |= {"reasoner": llm, "reasoner_url": server.url}
    server.fault = lambda _, prompt: (500, {}) if FEW[0]["question"] in prompt else None
    assert criticr_jax.probe(**settings)["incomplete_questions"] == 1
    assert transcripts(
        {run.id: run for run in read_trajectories([settings["out"]])}
    ) == transcripts(plain)
    server.fault, before = lambda *_: None, len(server.requests)
    result = criticr_jax.probe(**settings)
    assert len(server.requests) - before == 2 and result["incomplete_questions"] == 0
    assert all(run.is_probed and not run.error for run in read_trajectories([settings["out"]]))


def test_probing_later_keeps_the_runs_context_and_mends_its_failed_probes(
    collect, server, llm, tmp_path
):
    server.context, rows = 40_000, [FEW[0] | {"question": "w1 " * 3000 + "w2"}]
    server.fault = lambda role, _: (
        (500, {}) if role == "probe" and not server.usage["probe"]["calls"] > 1 else None
    )
    settings = {"critic": "none", "context_tokens": 32_768, "retries": 0}
    assert collect(server, [*rows, FEW[1]], **settings, probe=True, concurrency=1)["q0"].error
    later = {"trajectories": tmp_path / "out", "reasoner": llm, "reasoner_url": server.url}
    criticr_jax.probe(**later, out=tmp_path / "later")
    assert all(run.is_probed and not run.error for run in read_trajectories([tmp_path / "later"]))
    assert (
        criticr_jax.probe(**later, context_tokens=8192, out=tmp_path / "short")[
            "incomplete_questions"
        ]
        == 1
    )
    with pytest.raises(CriticrError, match="in two of the sources"):
        criticr_jax.probe(
            **later | {"trajectories": [tmp_path / "out", tmp_path / "later"]}, out=tmp_path / "x"
        )


def test_an_imported_transcript_is_probed_after_our_prompt(server, llm, tmp_path):
    text = "<think>a</think><search>q</search><information>Doc 1(Title: T) x</information>"
    row = FEW[0] | {"output": text + "<think>b</think><answer>w1</answer>"}
    criticr_jax.convert(files=tiny.write_lines(tmp_path / "raw.jsonl", [row]), out=tmp_path / "in")
    settings = {"trajectories": tmp_path / "in", "out": tmp_path / "out"}
    with pytest.raises(CriticrError, match="builtin did not write these"):
        criticr_jax.probe(**settings, reasoner="builtin")
    criticr_jax.probe(**settings, reasoner=llm, reasoner_url=server.url)
    (run,) = read_trajectories([tmp_path / "out"])
    assert [probe.answer for probe in run.probes] == ["seen 0", "seen 1"]
    assert server.requests[-1][1]["prompt"].endswith(f"[assistant]{text}<think>b</think><answer>")


def test_a_cap_answers_with_one_probe_and_leaves_shorter_runs_alone(collect, server, tmp_path):
    def search_on(prompt):
        if FEW[0]["question"] in prompt.partition("[assistant]")[0]:
            return mock_llm.continue_turn(prompt)
        return mock_llm.answer_probe(prompt) or "<think>More.</think><search>w1 w2</search>"

    server.reason = search_on
    runs = collect(server, FEW[:2], critic="none", stop_after=2)
    short, long = runs["q0"], runs["q1"]
    assert (short.end_reason, short.probes, short.stop) == ("answer", [], None)
    assert (long.end_reason, long.answer, len(long.searches)) == ("early_stop", "seen 2", 2)
    assert server.usage["probe"]["calls"] == 1
    assert criticr_jax.eval(trajectories=tmp_path / "out")["end_reasons"]["early_stop"] == 1


@pytest.mark.hub
def test_the_builtin_agent_searches_until_it_is_sure_and_probes_as_it_thinks(tmp_path):
    texts = [
        "Emma\nEmma is a novel that was written by Jane Austen.",
        *(f"Tide {n}\nThe sea rose {n} feet." for n in range(8)),
    ]
    corpus = tiny.write_lines(tmp_path / "c.jsonl", [{"id": t, "contents": t} for t in texts])
    criticr_jax.index(kind="bm25", corpus=corpus, out=tmp_path / "index")
    rows = [
        {"question": q, "answer": "a"} for q in ("Who wrote Emma?", "Which king tamed the sea?")
    ]
    agent = {"reasoner": "builtin", "critic": "none", "index": tmp_path / "index"}
    agent["questions"] = tiny.write_lines(tmp_path / "q.jsonl", rows)

    def runs(name):
        return sorted(read_trajectories([tmp_path / name]), key=lambda run: run.id)

    criticr_jax.collect(**agent, probe=True, precision="float32", out=tmp_path / "live")
    sure, unsure = runs("live")
    assert (sure.answer, len(sure.searches), len(unsure.searches)) == ("Jane Austen", 1, 5)
    for probe, turn in zip(unsure.probes[1:], unsure.transcript.turns[1:], strict=True):
        assert f"{probe.answer} (confidence {probe.confidence:.1f})" in turn.thought

    criticr_jax.collect(**agent, builtin_searches="two", precision="float32", out=tmp_path / "two")
    criticr_jax.probe(
        trajectories=tmp_path / "two",
        reasoner="builtin",
        precision="float32",
        out=tmp_path / "later",
    )
    for run in runs("later"):
        assert len(run.searches) == 2 and run.probes[0].answer is None
        assert f"(confidence {run.probes[2].confidence:.1f})" in run.transcript.turns[2].thought
