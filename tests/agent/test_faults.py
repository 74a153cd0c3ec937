"""Whatever a server does, each question ends once, and no fault becomes a label."""

import collections
import itertools
import random
import signal
import subprocess
import threading
import time

import pytest

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.data.trajectory_files import read_trajectories
from tests import processes
from tests.agent.conftest import QUESTIONS, llm_totals, summary_of, transcripts
from tests.mock_llm import DROP, MockServer
from tests.records import papers_pairs

FAULTS = [
    (429, {}, {"Retry-After": "0.01"}),
    (500, {}),
    DROP,
    (200, b""),
    (200, b'{"choices": [{"te'),
    (200, b'{"choices": [{"te', {"Content-Length": 99}),
    (200, {"choices": []}),
    (200, "junk"),
    (200, {"choices": [{"text": "", "finish_reason": "stop"}]}),
    (200, {"choices": [{"text": "<answer>x</answer>", "finish_reason": "abort"}]}),
    (200, {"choices": [{"text": "<think>a", "finish_reason": "insufficient_system_resource"}]}),
    "stall",
]


def pairs_of(trajectories):
    return set(papers_pairs(trajectories.values()))


@pytest.fixture
def unbroken(collect, llm):
    with MockServer(llm) as sound:
        return collect(sound, out="unbroken")


def test_a_storm_of_faults_ends_as_a_calm_run_and_every_call_is_counted(
    collect, server, unbroken, tmp_path
):
    chance, faults, served = random.Random(0), itertools.cycle(FAULTS), []

    def fault(role, prompt):
        if role == "other" or chance.random() > 0.3:
            return None
        served.append(chosen := next(faults))
        time.sleep(0.7 * (chosen == "stall"))
        return DROP if chosen == "stall" else chosen

    server.fault, incomplete = fault, []
    while not incomplete or incomplete[-1]:
        runs = collect(server, concurrency=12, retries=1, request_seconds=0.5)
        assert len(runs) == 24 and pairs_of(runs) <= pairs_of(unbroken)
        incomplete.append(summary_of(tmp_path / "out")["incomplete_questions"])
    assert len(incomplete) > 1 and all(fault in served for fault in FAULTS)
    assert transcripts(runs) == transcripts(unbroken) and server.most_running <= 12 + 4
    assert llm_totals(summary_of(tmp_path / "out")["usage"]) == llm_totals(server.usage)


def test_each_roles_totals_in_the_trajectories_equal_the_servers_log(collect, server):
    counter = itertools.count()
    server.fault = lambda *_: (500, {}) if next(counter) % 15 == 0 else None
    totals = collections.defaultdict(collections.Counter)
    for role, usage in (
        i for run in collect(server, concurrency=6).values() for i in run.usage.items()
    ):
        totals[role].update(dict(usage))
    assert sum(counts.pop("retries") for counts in totals.values()) == -(
        -len(server.requests) // 15
    )
    del totals["retriever"]
    assert totals == server.usage and len(totals) == 4 and server.most_running <= 6


@pytest.mark.parametrize("role", ["reasoner", "judge", "refiner"])
def test_a_reply_cut_off_at_any_point_gives_no_wrong_answer_or_label(
    collect, server, unbroken, role
):
    lengths = itertools.count(1, 2)

    def cut(body, choice):
        holder, key = (choice["message"], "content") if "messages" in body else (choice, "text")
        is_refiner = "<query>" in holder[key]
        if role == ("reasoner" if key == "text" else "refiner" if is_refiner else "judge"):
            holder[key], choice["finish_reason"] = holder[key][: next(lengths)], "length"
        return choice

    server.rewrite = cut
    runs = collect(server)
    assert transcripts(runs) != transcripts(unbroken)
    for id_, run in runs.items():
        assert run.answer in (None, unbroken[id_].answer)
        assert run.end_reason == ("answer" if run.answer else "no_action")
        assert run.verdicts[:1] in ([], ["error"], unbroken[id_].verdicts[:1])
    assert {(p.query, p.positive) for p in pairs_of(runs)} <= {
        (p.query, p.positive) for p in pairs_of(unbroken)
    }


def test_a_stalled_judge_times_out_into_an_error_and_not_a_label(collect, server):
    def stall(role, prompt):
        time.sleep(2 * (role == "judge" and QUESTIONS[0]["question"] in prompt))

    server.fault = stall
    stalled = collect(server, QUESTIONS[:2], request_seconds=0.5, retries=0)["q0"]
    assert stalled.verdicts == ["error"] and "Timeout" in stalled.error and stalled.answer


def test_rate_limits_use_up_no_retries_while_others_are_served(collect, server, unbroken):
    counter = itertools.count()
    server.fault = lambda *_: (429, {}) if next(counter) % 3 else None
    assert transcripts(collect(server, retries=0)) == transcripts(unbroken)


@pytest.mark.parametrize("how", ["errors", "hangs up", "stalls", "out of quota", "no credit"])
def test_a_dead_server_stops_the_run_and_resuming_loses_and_doubles_nothing(
    collect, server, unbroken, tmp_path, how
):
    counter, revived = itertools.count(), threading.Event()

    def die(*_):
        if next(counter) > 40:
            revived.wait(60 * (how == "stalls"))
            return {"errors": (503, {}), "out of quota": (429, {}), "no credit": (400, {})}.get(
                how, DROP
            )

    server.fault = die
    with pytest.raises(CriticrError, match=r"keeps failing.*repeat the command"):
        collect(server, concurrency=3, patience_seconds=1)
    revived.set()
    path = tmp_path / "out/trajectories.jsonl"
    kept = [run for run in read_trajectories([path]) if run.error is None]
    assert 0 < len(kept) < 24
    with pytest.raises(CriticrError, match="unfinished"):
        criticr_jax.eval(trajectories=tmp_path / "out")
    path.write_bytes(path.read_bytes() + b'{"format_version": 1, "id": "q2')
    server.fault, server.requests = lambda *_: None, []
    assert transcripts(collect(server)) == transcripts(unbroken)
    assert sum(role == "reasoner" for role, _ in server.requests) == 2 * (24 - len(kept))
    ours, its = llm_totals(summary_of(tmp_path / "out")["usage"]), llm_totals(server.usage)
    # A request that was being sent as the run stopped may not have arrived.
    assert 0 <= ours.pop("calls") - its.pop("calls") <= 3 and ours == its
    with pytest.raises(CriticrError, match="k was 1 and is now 2"):
        collect(server, k=2)


def test_a_run_that_stops_before_any_question_ends_keeps_its_costs(collect, server, tmp_path):
    counter = itertools.count()
    server.fault = lambda *_: (503, {}) if next(counter) > 1 else None
    with pytest.raises(CriticrError, match="keeps failing"):
        collect(server, concurrency=1)
    server.fault = lambda *_: None
    collect(server, QUESTIONS[:2], k=2)
    assert llm_totals(summary_of(tmp_path / "out")["usage"]) == llm_totals(server.usage)


def test_a_server_that_limits_our_rate_is_not_dead(collect, server):
    starved = QUESTIONS[1]["question"]
    server.fault = lambda role, prompt: (429, {}) if role == "other" or starved in prompt else None
    runs = collect(server, QUESTIONS[:3], concurrency=1, request_seconds=0.5, retries=0)
    assert [run.end_reason for run in runs.values()] == ["answer", "error", "answer"]


def test_one_slow_request_is_not_a_dead_server(collect, server):
    counter = itertools.count()
    server.fault = lambda *_: time.sleep(1.5 * (next(counter) == 0))
    (run,) = collect(server, QUESTIONS[:1], patience_seconds=1).values()
    assert run.answer and not run.error and "other" in server.usage


def test_a_question_stays_on_one_of_several_servers_until_that_one_dies(collect, llm, unbroken):
    with MockServer(llm) as first, MockServer(llm) as second:
        urls = [first.url, second.url]
        assert transcripts(collect(None, reasoner_url=urls)) == transcripts(unbroken)
        asked = [
            {
                body["prompt"].partition("[assistant]")[0]
                for _, body in server.requests
                if "prompt" in body
            }
            for server in (first, second)
        ]
        assert list(map(len, asked)) == [12, 12] and not asked[0] & asked[1]

        counter, second.requests = itertools.count(), []
        second.fault = lambda *_: DROP if next(counter) > 4 else None
        runs = collect(None, out="one", reasoner_url=urls, retries=0, concurrency=4)
        assert transcripts(runs) == transcripts(unbroken) and len(second.requests) < 20


def test_a_killed_or_terminated_command_resumes(collect, server, unbroken, bm25, llm, tmp_path):
    log, server.delay = tmp_path / "out/trajectories.jsonl", 0.02
    flags = {"questions": tmp_path / "questions.jsonl", "index": bm25, "out": log.parent}
    flags |= {"reasoner": "m", "reasoner-url": server.url, "protocol": "react", "concurrency": 2}
    command = processes.command("collect", *(f"--{name}={value}" for name, value in flags.items()))
    server.context = None
    for lines, sent, status in ((3, signal.SIGKILL, -9), (8, signal.SIGTERM, 143)):
        with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
            while not log.exists() or log.read_bytes().count(b"\n") < lines:
                assert process.poll() is None
                time.sleep(0.005)
            process.send_signal(sent)
            assert process.wait(60) == status and b"Traceback" not in process.stderr.read()
    server.delay = 0
    subprocess.run(command, check=True, timeout=120)
    runs = {run.id: (run.answer, run.verdicts) for run in read_trajectories([log.parent])}
    assert runs == {id_: (run.answer, run.verdicts) for id_, run in unbroken.items()}
    # Only the two questions in progress at the kill go uncounted, at five calls each.
    ours, its = llm_totals(summary_of(log.parent)["usage"]), llm_totals(server.usage)
    assert -2 <= its["calls"] - ours["calls"] <= 2 * 5 and len(list(log.parent.glob("aband*"))) == 1
