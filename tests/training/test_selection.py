"""Choosing between the base model and trained ones, alone and in a run's rounds."""

import json
import re
import shutil

import numpy as np
import pytest

import criticr_jax
from criticr_jax.configs import RunConfig
from criticr_jax.data.pair_dataset import read_pair_dataset
from criticr_jax.evaluation.verdict import verdict_on_training
from criticr_jax.splitting import split_questions
from criticr_jax.training.selection import Candidate, choose
from tests import processes, tiny
from tests.mock_llm import MockServer


def scores(found, of=40):
    return {("", str(number)): float(number < found) for number in range(of)}


@pytest.mark.parametrize(
    ("found", "blend"),
    [((20, 25, 22), 0.5), ((20, 19, 21), 1), ((20, 20, 20), 0), ((20, 5, 0), 0), ((9, 0, 0), 1)],
)
def test_the_best_wins_a_tie_keeps_the_base_and_no_evidence_keeps_training(found, blend):
    candidates = (Candidate("main", each) for each in (0.0, 0.5, 1.0))
    chosen = choose(dict(zip(candidates, map(scores, found), strict=True)))
    assert chosen["blend"] == blend and bool(chosen["candidates"]) == (found[0] > 9)
    verdict = verdict_on_training({}, [chosen | {"questions": 40}])
    assert ("model/ has its weights" in verdict) == (blend == 0)


@pytest.mark.parametrize(("given", "held_out"), [(49, 0), (100, 20), (900, 90), (12_000, 1000)])
def test_validation_takes_whole_questions_from_training(tmp_path, given, held_out):
    rows = [{"question": f"q{n // 2}{'?' * (n % 2)}", "answer": 1} for n in range(2 * given + 2)]
    paths = {
        "questions": tiny.write_lines(tmp_path / "a.jsonl", rows),
        "eval_questions": tiny.write_lines(tmp_path / "b.jsonl", rows[:1]),
    }
    split = split_questions(RunConfig(**paths, corpus="c", reasoner="r", out="o"), trains=True)
    assert (len(split.validation), split.removed) == (2 * held_out, 2)
    assert set(split.validation) <= set(split.training)


@pytest.fixture(scope="module")
def run(model, corpus, llm, tmp_path_factory):
    """Two rounds, from a spreadsheet. Every answer is w7, and the critic accepts only that."""
    folder = tmp_path_factory.mktemp("rounds")
    rows = [f"{row['question']} w7;w7\n" for row in tiny.question_rows(200)]
    (folder / "q.csv").write_text("Frage;Antwort\n" + "".join(rows))

    def judge(body, choice):
        shown = body.get("messages", [{"content": ""}])[0]["content"].partition("Retrieved")[2]
        verdict = "yes" if re.search(r"\bw7\b", shown.partition("The agent's")[0]) else "no"
        reply = f"<satisfactory>{verdict}</satisfactory>"
        return choice | {"message": {"content": reply}} if shown else choice

    with MockServer(llm) as server:
        server.rewrite = judge
        settings = dict(
            model=model,
            corpus=corpus,
            questions=folder / "q.csv",
            columns={"question": "Frage", "answer": "Antwort"},
            reasoner=llm,
            reasoner_url=server.url,
            systems="critic-embed",
            precision="float32",
            rounds=2,
            epochs=6,
            index_negatives=0,
            batch_size=16,
            # Only the variant can learn anything.
            learning_rate=1e-12,
            variants={"bold": {"learning_rate": 3e-3, "max_negatives": 1}},
            check_resources=False,
            out=folder / "run",
        )
        yield folder / "run", criticr_jax.run(**settings), settings


def test_a_rounds_choice_follows_whole_indexes_of_its_candidates(run, corpus, tmp_path):
    out, results, _ = run
    validation = {
        json.loads(line)["question"]
        for line in (out / "questions/validation.jsonl").read_text().splitlines()
    }
    assert not validation & {pair.question for _, pair in read_pair_dataset(out / "round-1/pairs")}
    lines = (out / "round-1/trajectories/train/trajectories.jsonl").read_text().splitlines()
    (held_out := tmp_path / "t.jsonl").write_text(
        "\n".join(line for line in lines if json.loads(line)["question"] in validation)
    )
    selection, weights = results["selections"][0], []
    assert selection["questions"] == len(validation) == results["mining"]["held_out_trajectories"]
    base, still, half, _, whole = selection["candidates"]
    assert selection["variant"] == "bold" and still["gain"]["mean"] <= 0
    training = out / "round-1/variants/bold/training"
    assert {len(p.negatives) for _, p in read_pair_dataset(training.with_name("pairs"))} == {0, 1}
    for candidate in (base, half, whole):
        model, index = (tmp_path / f"{name}{candidate['blend']}" for name in ("model", "index"))
        criticr_jax.export(checkpoint=training, blend=candidate["blend"], out=model)
        criticr_jax.index(model=model, corpus=corpus, precision="float32", out=index)
        found = criticr_jax.eval(
            index=index, trajectories=held_out, depths=[1, 3], precision="float32"
        )["answer_recall"]
        # The pool leaves out a few of the 300 passages.
        near = pytest.approx(np.mean(list(found.values())), abs=0.05 * bool(weights) + 1e-9)
        assert candidate["answer_recall"]["mean"] == near
        if candidate["blend"] == selection["blend"]:
            confirmed = selection["confirmation"]["answer_recall"]["mean"]
            assert confirmed == pytest.approx(np.mean(list(found.values())))
        weights.append(tiny.read_tensors(model))
    for name, base in tiny.read_tensors(out / "round-1/training/base").items():
        np.testing.assert_array_equal(weights[0][name], base)
        np.testing.assert_allclose(weights[1][name], (base + weights[2][name]) / 2, atol=1e-6)


def test_a_second_round_goes_on_from_the_first_ones_model(run):
    out, results, _ = run
    stages = {name: stage["inputs"] for name, stage in results["provenance"]["stages"].items()}
    first, second = (selection["blend"] for selection in results["selections"])
    assert (stages["round-1/model"].get("blend", 1), stages["model"].get("blend", 1)) == (
        first,
        second,
    )
    weights = stages["round-1/index"]["encoder"]["weights"]
    assert stages["round-2/trajectories/train"]["index"]["encoder"]["weights"] == weights
    assert stages["round-2/training"]["encoder"]["weights"] == weights
    assert weights != stages["index-base"]["encoder"]["weights"]
    page = (out / "report.html").read_text()
    assert "held out to choose the model" in page
    assert "Choosing the model" in page and page.count("data:image/png") == 2


@pytest.mark.slow
def test_two_hosts_choose_as_one_does(run, tmp_path):
    _, results, settings = run
    changes = {"rounds": 1, "out": tmp_path / "run"}
    (recipe := tmp_path / "recipe.yaml").write_text(json.dumps(settings | changes, default=str))
    with processes.Pod(processes.command("run", recipe)) as pod:
        pod.finish()
    (selection,) = json.loads((tmp_path / "run/results.json").read_text())["selections"]
    assert selection["variant"] == "bold" and selection["confirmation"]["holds"]
    assert selection["candidates"][0] == results["selections"][0]["candidates"][0]


def test_a_winner_that_loses_on_the_whole_corpus_gives_way_to_the_base_model(run, model):
    """As if killed once that was known. It comes last, since it changes the folder."""
    out, _, settings = run
    for name in ("round-2", "model", "index-trained", "trajectories/critic-embed"):
        shutil.rmtree(out / name)
    manifest = out / "round-1/confirmation/criticr.json"
    tiny.edit_json(manifest, result=json.loads(manifest.read_text())["result"] | {"holds": False})
    results = criticr_jax.run(**settings)
    assert "model/ has its weights" in results["verdict"] and len(results["selections"]) == 1
    assert not any((out / name).exists() for name in ("round-1/index", "round-2"))
    base = tiny.read_tensors(model)
    for name, weight in tiny.read_tensors(out / "model").items():
        np.testing.assert_array_equal(weight, base[name])
