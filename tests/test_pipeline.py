import json
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.data.trajectory_files import read_trajectories
from tests import processes, tiny
from tests.fake_gcs import FakeBucket
from tests.mock_llm import MockServer
from tests.processes import Pod
from tests.training.test_train import assert_weights_close

SYSTEMS = ["baseline", "critic-r-zero", "critic-embed", "critic-r"]
DATASET = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def server(llm):
    with MockServer(llm) as running:
        yield running


@pytest.fixture(scope="module")
def settings(model, corpus, llm, server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    training, evaluation = tiny.question_rows(40), tiny.question_rows(12, seed=1)
    training.append(
        evaluation[0] | {"id": "leak", "question": evaluation[0]["question"].upper() + "?"}
    )
    metadata = {"dataset": DATASET, "gold_passage_ids": ["p1"]}
    return {
        "model": str(model),
        "corpus": str(corpus),
        "questions": str(tiny.write_lines(folder / "train.jsonl", training)),
        "eval_questions": str(
            tiny.write_lines(
                folder / "dev.jsonl", [row | {"metadata": metadata} for row in evaluation]
            )
        ),
        "reasoner": llm,
        "reasoner_url": server.url,
        "precision": "float32",
        "systems": SYSTEMS,
        "shard_rows": 10,
        "epochs": 9,
        "batch_size": 16,
        "learning_rate": 1e-3,
    }


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return out, criticr_jax.run(**settings, out=out)


def test_run_compares_four_systems_and_says_what_made_them(unbroken):
    out, results = unbroken
    assert json.loads((out / "results.json").read_text()) == results
    assert list(results["systems"]) == SYSTEMS
    for name, system in results["systems"].items():
        assert (system["em"], system["f1"], system["questions"]) == (1, 1, 12)
        assert "gold_recall" in system and ("gain" in system) == (name != "baseline")
        assert ("judge" in system["cost"]) == (name in ("critic-r-zero", "critic-r"))
    assert results["mining"]["trajectories"] == 40 and results["mining"]["negatives_from_index"] > 0
    assert "without a comparison with the base model" in results["notes"][1]
    assert "1 training questions were dropped" in results["notes"][0]
    stages = results["provenance"]["stages"]
    weights = [
        stages[f"trajectories/{name}"]["inputs"]["index"]["encoder"]["weights"] for name in SYSTEMS
    ]
    assert weights[0] == weights[1] != weights[2] == weights[3]
    assert "<satisfactory>" in stages["trajectories/train"]["inputs"]["prompts"]["judge"]
    assert "jax" in stages["training"]["versions"]
    page = (out / "report.html").read_text()
    assert "critic-embed" in page and "alert(1)" in page and "<script>alert" not in page
    assert results["verdict"] in page and page.count("data:image/png") == 2
    (out / "report.html").unlink()
    criticr_jax.report(folder=out)
    assert (out / "report.html").read_text() == page


def test_a_run_killed_in_every_stage_ends_as_an_unbroken_one(unbroken, settings, server, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(json.dumps(settings))
    out = tmp_path / "run"
    arguments = "run", recipe, "--out", out, "--concurrency", 2, "--checkpoint-seconds", 0

    def has_lines(name):
        path = out / "trajectories" / name / "trajectories.jsonl"
        return lambda: path.exists() and path.read_bytes().count(b"\n") >= 3

    def holds(pattern):
        return lambda: any(out.glob(pattern))

    server.delay, server.requests = 0.01, []
    moments = [
        holds("index-base/vectors/000003.npy"),
        has_lines("train"),
        holds("pairs/.partial"),
        holds("training/checkpoints/9.orbax*"),
        holds("model/.partial/model.safetensors"),
        holds("index-trained/vectors/000003.npy"),
        has_lines("critic-r-zero"),
    ]
    for ready in moments:
        children = processes.kill_when(ready, *arguments)
        # The stages that use a device each have a process.
        assert len(children) == (ready is not moments[2])
        _, alive = psutil.wait_procs(children, timeout=3)
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
        assert not (out / "results.json").exists()
    results = json.loads(processes.criticr(*arguments, "--json").stdout)

    assert results["systems"] == unbroken[1]["systems"]
    expected = tiny.read_tensors(unbroken[0] / "model")
    for name, weight in tiny.read_tensors(out / "model").items():
        np.testing.assert_array_equal(weight, expected[name])
    # Each question starts once, and again only if it was one of two in flight at a kill.
    first_turns = sum(body.get("prompt", "").endswith("[assistant]") for _, body in server.requests)
    assert 40 + 4 * 12 <= first_turns <= 40 + 4 * 12 + 2 * 2


@pytest.mark.slow
def test_two_hosts_share_a_run_on_an_object_store_and_resume_it(
    unbroken, settings, server, tmp_path
):
    with FakeBucket() as bucket:
        stored = {
            name: bucket.put(f"in/{Path(settings[name]).name}", Path(settings[name]).read_bytes())
            for name in ("corpus", "questions", "eval_questions")
        }
        recipe = tiny.write_lines(tmp_path / "recipe.yaml", [settings | stored])
        run = processes.command("run", recipe, "--out", f"{bucket.url}/run", "--shard-rows", 50)
        server.delay, server.requests = 0, []
        with Pod([*run, "--checkpoint-seconds", 0], environment=bucket.environment) as pod:
            pod.wait_until(lambda: "run/training/checkpoints/2/commit_success.txt" in bucket.writes)
            pod.members[1].terminate()
            assert all("and stopped, on SIGTERM" in log for log in pod.finish(143))
        with Pod(run, environment=bucket.environment) as pod:
            assert all("Resuming after step" in log for log in pod.finish())

    assert not bucket.refused
    results = json.loads(bucket.objects["run/results.json"])
    assert results["systems"] == unbroken[1]["systems"]
    weights = safetensors.numpy.load(bucket.objects["run/model/model.safetensors"])
    assert_weights_close(weights, tiny.read_tensors(unbroken[0] / "model"), 3e-5)
    # Nothing was done twice, and each host did half.
    first_turns = sum(body.get("prompt", "").endswith("[assistant]") for _, body in server.requests)
    assert first_turns == 40 + 4 * 12
    assert sum("/vectors/" in name for name in bucket.writes) == 2 * 6
    for host in range(2):
        files = bucket.names(f"run/trajectories/train/trajectories-{host}-of-2.")
        assert sum(bucket.objects[name].count(b"\n") for name in files) == 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"corpus": "absent.jsonl"}, r"absent\.jsonl does not exist"),
        ({"eval_questions": "absent.jsonl"}, r"absent\.jsonl does not exist"),
        ({"learning_rat": 1}, "Unknown setting learning_rat. Did you mean learning_rate"),
        ({"correct": "absent:function"}, "cannot be imported"),
        ({"correct": "os:sep"}, "not a function"),
        ({"variants": {"a": {}}}, "at least 50 questions"),
        ({"reasoner": "none"}, "Only the critic can be none"),
        ({"critic": "none"}, "Remove --critic none"),
        ({"kind": "bm25"}, "Bad value for kind"),
        ({"process_count": 2}, "--coordinator, --process-count and --process-index together"),
        ({"corpus": "s3://bucket/corpus.jsonl"}, "a local path or a gs:// URL"),
        ({"reasoner": "other"}, "does not serve other"),
    ],
)
def test_mistakes_are_found_before_the_first_stage(settings, tmp_path, change, message):
    with pytest.raises(CriticrError, match=message):
        criticr_jax.run(**settings | change, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_mended_corpus_runs_and_mining_nothing_stops_before_training(settings, tmp_path):
    (broken := tmp_path / "corpus.jsonl").write_text("{")
    settings = settings | {
        "out": tmp_path / "run",
        "eval_questions": None,
        "correct": lambda *_: False,
        "answer_depth": 0,
    }
    with pytest.raises(CriticrError, match=r"corpus\.jsonl, line 1"):
        criticr_jax.run(**settings | {"corpus": broken})
    with pytest.raises(CriticrError, match="No pair was mined: 0 of 32 trajectories"):
        criticr_jax.run(**settings)
    assert not (tmp_path / "run/training").exists()
    held_out = (tmp_path / "run/questions/eval.jsonl").read_text()
    assert not any(
        t.question in held_out for t in read_trajectories([tmp_path / "run/trajectories/train"])
    )


@pytest.mark.hub
@pytest.mark.slow
def test_the_demo_trains_a_retriever_that_beats_the_base_one(tmp_path):
    printed = processes.criticr("demo", "--out", tmp_path, "--seed", 7).stdout
    assert (
        "shows the machinery, not the gain on real data" in printed and "built-in agent" in printed
    )
    gain = json.loads((tmp_path / "results.json").read_text())["systems"]["critic-embed"]["gain"]
    assert gain["gold_recall"]["low"] > 0 and gain["f1"]["low"] > 0
