"""From `collect --probe` to `collect --stopper`, with a scripted LLM and a tiny encoder."""

import json
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.configs import FitStopperConfig
from criticr_jax.data.folders import open_folder
from criticr_jax.data.trajectory_files import how_collected, read_trajectories
from criticr_jax.models.settings import ComputeSettings
from criticr_jax.stopping.candidates import CANDIDATES
from criticr_jax.stopping.features import FEATURES, SOURCES
from criticr_jax.stopping.reading import read_data
from criticr_jax.stopping.serialization import deserialize_description
from criticr_jax.stopping.store import Store
from criticr_jax.stopping.study import Sample, Study
from tests import manual, processes, records, tiny
from tests.mock_llm import MockServer
from tests.processes import Pod
from tests.reporting.test_report import write_run

PROGRAM = Path(__file__).parents[2] / "train/stopper.py"
ROWS = list({row["question"]: row for row in tiny.question_rows(440)}.values())
FITTING, TESTING = ROWS[:400], ROWS[400:]


def fate_of(question):
    """How many searches it makes, and after which of them it knows the answer."""
    fate = random.Random(question)
    knowing = [range(1, 5), range(1, 5), range(2, 5), range(3, 5), range(1, 3), range(0)]
    return fate.randint(3, 4), fate.choice(knowing)


def reason(prompt):
    """Its thought says whether it knows."""
    question, written = re.search("Question: (.*)", prompt)[1], prompt.partition("[assistant]")[2]
    (searches, knowing), done = fate_of(question), written.count("</information>")
    knows = done in knowing
    answer = question.split()[-1] if knows else f"no idea {done}"
    if prompt.endswith("<answer>"):
        return f"{answer}</answer>"
    action = (
        f"<answer>{answer}</answer>"
        if done == searches
        else f"<search>w{2 * done} {question}</search>"
    )
    turn = f"<think>{'w1 w1 w1' if knows else 'w2'}</think>\n{action}"
    return turn.removeprefix(written.rpartition("</information>")[2].lstrip("\n"))


@pytest.fixture(scope="module")
def agent(llm, index):
    with MockServer(llm) as server:
        server.reason = reason
        yield {
            "reasoner": llm,
            "reasoner_url": server.url,
            "index": index,
            "precision": "float32",
            "concurrency": 32,
        }


@pytest.fixture(scope="module")
def inputs(agent, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopping")
    for name, rows in (("fitting", FITTING), ("testing", TESTING)):
        questions = tiny.write_lines(folder / f"{name}.jsonl", rows)
        criticr_jax.collect(**agent, questions=questions, probe=True, out=folder / name)
    return {
        "trajectories": str(folder / "fitting"),
        "eval_trajectories": str(folder / "testing"),
        "index": str(agent["index"]),
        "encoder": str(model),
        "precision": "float32",
        "regressor_learning_rate": 3e-3,
        "regressor_batch_size": 16,
        "regressor_epochs": 1,
        "keep_quality": 0.95,
    }


@pytest.fixture(scope="module")
def stopper(inputs, tmp_path_factory):
    """With every default rule and regressor, by a command that is killed once on the way."""
    folder = tmp_path_factory.mktemp("fitted")
    command = "fit-stopper", "--recipe", tiny.write_lines(folder / "r.yaml", [inputs])
    command += "--out", (out := folder / "stopper"), "--checkpoint-seconds", 0
    processes.kill_when(lambda: any(out.glob("training/shared/checkpoints/?")), *command)
    done = processes.criticr(*command[:-2])
    assert "Resuming after step" in done.stderr
    assert re.search(r"unsup\. \+ sup\. .*\n(.*\n)* +paper's thresholds", done.stdout)
    return out


def replay(config):
    """The test questions' runs, and what the folder's rule does with them offline."""
    data, store = (
        read_data(config, how_collected(config.trajectories)),
        Store(config.out, ComputeSettings(precision="float32")),
    )
    extracted = {name: store.read_features(name) for name in SOURCES if store.has_features(name)}
    study = Study(Sample.join(data.runs, extracted, data.prices), data.parts, config.seed)
    described = deserialize_description(open_folder(config.out, "stopper").result["stopper"])
    heads = store.read_heads(described.rule.reads)
    return (
        study,
        data.prices,
        study.part("test").replay(CANDIDATES[described.name], heads),
        described.rule,
    )


def test_one_command_gives_a_certified_rule_the_papers_table_and_a_report(stopper):
    result = open_folder(stopper, "stopper").result
    chosen = result["rules"]["chosen"]
    assert "keeps 95% of the F1 with 90% confidence" in result["verdict"]
    assert chosen["f1_kept"]["high"] >= 0.95 and chosen["cost_saved"]["mean"] > 0.3
    assert chosen["over_cap_at_equal_cost"]["mean"] > 0
    for name in ("sup.", "shared", "probe"):
        assert result["correlations"][name]["quality"].keys() == {"1", "3", "5"}
        assert result["correlations"][name]["quality"]["3"]["r"]["mean"] > 0.5
    assert {"paper", "gain-all", "paper's thresholds", "cap 2"} < result["rules"].keys()
    assert (stopper / "report.html").read_text().count("data:image/png") == 2
    assert len(list(stopper.glob("models/*/model.safetensors"))) == 6 + 1 + 1


def test_the_manuals_example_scores_with_a_regressor(stopper, monkeypatch):
    monkeypatch.chdir(stopper.parent)
    names = dict.fromkeys(("question", "first_thought", "query", "thought"), "w1")
    exec(manual.blocks("docs/stopping.md", "python")[0], names)
    assert names["scores"].shape == (1,)


def test_a_runs_report_shows_its_stopper(stopper, tmp_path):
    write_run(tmp_path, 4)
    criticr_jax.report(folder=tmp_path, stopper=stopper)
    page = (tmp_path / "report.html").read_text()
    assert "keeps 95% of the F1" in page and page.count("data:image/png") == 2


def test_the_analysis_equals_what_the_script_did(stopper):
    fates = [fate_of(row["question"]) for row in ROWS]
    searches = np.array([count for count, _ in fates])
    quality = np.array(
        [[min(i, count) in knowing for i in range(5)] for count, knowing in fates], int
    )
    analysis, right = open_folder(stopper, "stopper").result["analysis"], quality[:, -1] == 1
    assert analysis["all"] == pytest.approx(
        {
            "runs": len(ROWS),
            "final_f1": right.mean(),
            "gain_over_first_probe": right.mean(),
            "mean_utility": right.sum() / searches.sum(),
            "mean_searches": searches.mean(),
        }
    )
    counts, changes = analysis["utility_histogram"]["counts"], np.diff(quality)
    assert (counts[0], counts[20], sum(counts)) == (
        (changes < 0).sum(),
        (changes > 0).sum(),
        searches.sum(),
    )
    assert analysis["curves"]["improving"]["quality"] == pytest.approx(quality[right].mean(0))


@pytest.mark.parametrize(
    "rule",
    [{}, {"rule": "gain-all"}, {"rule": "paper", "thresholds": [0.5, 1.5]}],
    ids=["default", "gain-all", "rollback"],
)
def test_live_stopping_decides_and_costs_as_replay_does(agent, inputs, stopper, tmp_path, rule):
    config = FitStopperConfig(
        **inputs | rule, reuse=stopper, out=tmp_path / "s" if rule else stopper
    )
    criticr_jax.fit_stopper(**dict(config))
    questions = tiny.write_lines(tmp_path / "testing.jsonl", TESTING)
    criticr_jax.collect(**agent, questions=questions, stopper=config.out, out=tmp_path / "live")
    live = {run.question: run for run in read_trajectories([tmp_path / "live"])}

    study, prices, offline, rule = replay(config)
    decided = zip(offline.runs.each, *offline.decisions(rule), *offline(rule), strict=True)
    for saved, stop, source, f1, loops, cost in decided:
        run = live[saved.question]
        assert (tuple(dict(run.stop).values()) if run.stop else (0, 0)) == (stop, source)
        assert (run.answer in run.golden_answers, len(run.searches)) == (f1, loops)
        assert prices(run.usage) == pytest.approx(cost)
    stops = [run.stop for run in live.values() if run.stop]
    if config.thresholds:
        assert any(stop.answer_from < stop.iteration for stop in stops)
    else:
        assert len({stop.iteration for stop in stops}) > 1
    column = FEATURES.index("p_ii_pred")
    assert np.isnan(study.part("regressors").values[:, column]).all()
    assert np.isfinite(study.part("heads").values[:, column]).all()


def test_a_stopper_works_from_python_and_says_when_the_agent_is_another(agent, stopper, caplog):
    settings = {name: value for name, value in agent.items() if name != "index"}
    settings |= {"retriever": agent["index"], "stopper": stopper}
    with criticr_jax.Agent(**settings) as same:
        assert "guarantee" not in caplog.text
        assert any(same.ask(row["question"]).end_reason == "early_stop" for row in TESTING[:3])
    with criticr_jax.Agent(**settings, critic="none"):
        assert "its guarantee does not hold: critic was" in caplog.text
    with pytest.raises(CriticrError, match="fitted for the protocol search-r1"):
        criticr_jax.Agent(**settings, protocol="react")


def test_too_few_questions_give_a_stopper_that_says_so_and_never_stops(agent, inputs, tmp_path):
    few = {"trajectories": inputs["eval_trajectories"], "encoder": inputs["encoder"]}
    result = criticr_jax.fit_stopper(**few, regressors="none", out=tmp_path / "stopper")
    assert re.search(
        r"cannot support any saving.*does not stop early.*would need \d+", result["verdict"]
    )
    questions = tiny.write_lines(tmp_path / "q.jsonl", TESTING[:4])
    live = criticr_jax.collect(
        **agent, questions=questions, stopper=tmp_path / "stopper", out=tmp_path / "live"
    )
    assert live["end_reasons"] == {"answer": 4} and "probe" not in live["usage"]


@pytest.mark.slow
def test_two_hosts_fit_final_answers_through_the_program(inputs, tmp_path):
    runs = [
        run.model_copy(update={"probes": []})
        for run in read_trajectories([Path(inputs["trajectories"])])
    ]
    unprobed = records.write(tmp_path / "unprobed.jsonl", runs)
    settings = {
        name: value for name, value in inputs.items() if "traj" not in name and name != "index"
    }
    with pytest.raises(CriticrError, match=r"has no probes\. Run `criticr probe`"):
        criticr_jax.fit_stopper(**settings, trajectories=unprobed, out=tmp_path / "out")
    settings |= {"final_answers": True, "regressors": "shared", "regressor_epochs": 3}
    recipe = tiny.write_lines(tmp_path / "r.yaml", [settings])
    with Pod([sys.executable, PROGRAM, recipe, tmp_path / "out", unprobed], slurm=True) as pod:
        pod.finish()
    result = json.loads((tmp_path / "out/criticr.json").read_text())["result"]
    assert result["regressors"].keys() == {"p_shared_pred"} and result["stopper"]["rule"] is None
    assert result["regressors"]["p_shared_pred"]["r"]["mean"] > 0.8


def test_mistakes_are_named(agent, inputs, stopper, corpus, tmp_path):
    criticr_jax.index(kind="bm25", corpus=corpus, out=tmp_path / "bm25")
    questions = tiny.write_lines(tmp_path / "q.jsonl", TESTING[:4])
    criticr_jax.collect(
        **agent, questions=questions, probe=True, stop_after=1, out=tmp_path / "cut"
    )
    alone = {"eval_trajectories": None}
    five = records.write(
        tmp_path / "five.jsonl", [*read_trajectories([Path(inputs["trajectories"])])][:5]
    )
    for changes, message in (
        ({"index": tmp_path / "bm25"}, "collected with another index"),
        ({"trajectories": tmp_path / "cut"}, "collected in different ways: stop_after"),
        ({"trajectories": tmp_path / "cut", **alone}, "was stopped early"),
        ({"trajectories": five, **alone}, "Only 5 questions can be used"),
        ({"rule": "paper", "regressors": "shared"}, "needs --regressors six"),
        ({"thresholds": [0.3, 0.2]}, "thresholds need a four-state rule"),
        ({"reuse": stopper, "seed": 1}, "fitted with other inputs: seed"),
        ({"out": stopper, "keep_quality": 0.9}, "keep_quality was 0.95"),
    ):
        with pytest.raises(CriticrError, match=message):
            criticr_jax.fit_stopper(**inputs | {"out": tmp_path / "out"} | changes)
    damaged = shutil.copytree(stopper, tmp_path / "damaged")
    (damaged / "heads.json").write_text("{}")
    with pytest.raises(CriticrError, match=r"heads\.json is damaged"):
        criticr_jax.collect(**agent, questions=questions, stopper=damaged, out=tmp_path / "live")
