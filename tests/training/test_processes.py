"""Training in real processes: on a pod, and when it is signalled, killed or out of disk."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import criticr_jax
from criticr_jax import CriticrError
from tests import processes, tiny
from tests.processes import Pod, on_full_disk
from tests.training.test_train import assert_weights_close, curve, exported

PROGRAM = Path(__file__).parents[2] / "train/embedder.py"


@pytest.fixture(scope="module")
def recipe(model, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("inputs"), tiny.pair_rows(120)
    # Both processes read this query, and each must learn of the other's positive for it.
    rows[1] = rows[1] | {"query": rows[0]["query"], "neg": rows[0]["pos"]}
    settings = {
        "model": str(model),
        "pairs": str(tiny.write_lines(folder / "pairs.jsonl", rows)),
        "epochs": 3,
        "batch_size": 14,
        "learning_rate": 1e-3,
        "temperature": 0.02,
        "precision": "float32",
        "validation_fraction": 0.1,
    }
    return tiny.write_lines(folder / "recipe.yaml", [settings])


@pytest.fixture(scope="module")
def one_device(recipe, tmp_path_factory):
    out = tmp_path_factory.mktemp("one") / "run"
    processes.criticr("train", "--recipe", recipe, "--out", out)
    return out


def assert_same_run(run, expected):
    assert_weights_close(exported(run), exported(expected), 3e-5)
    for name in ("train/loss", "train/negatives_per_query", "validation/loss"):
        ours, theirs = dict(curve(run, name)), dict(curve(expected, name))
        assert ours == pytest.approx(theirs, rel=1e-3)


def saved_steps(run):
    return [int(path.name) for path in run.glob("checkpoints/*") if path.name.isdigit()]


def test_two_slurm_tasks_of_four_devices_train_and_export_as_one_device(
    recipe, one_device, tmp_path
):
    program = sys.executable, PROGRAM, recipe, recipe.with_name("pairs.jsonl"), tmp_path
    with Pod(program, slurm=True) as pod:
        assert all("on 8 cpu device(s)" in output for output in pod.finish())
    (tmp_path / "model").rename(tmp_path / "training.model")
    assert_same_run(tmp_path / "training", one_device)


def test_a_pod_that_is_signalled_then_killed_resumes_on_other_devices(recipe, one_device, tmp_path):
    run = tmp_path / "run"
    train = "train", "--recipe", recipe, "--out", run, "--sharding", "full"
    with Pod(processes.command(*train, "--checkpoint-seconds", 0)) as pod:
        pod.wait_until(lambda: saved_steps(run))
        pod.members[1].terminate()
        steps = {re.search(r"Saved step (\d+) and stopped", log)[1] for log in pod.finish(143)}
    stopped = max(saved_steps(run))
    assert steps == {str(stopped)}

    with Pod(processes.command(*train, "--checkpoint-seconds", 0)) as pod:
        pod.wait_until(lambda: max(saved_steps(run)) > stopped + 3)
        pod.members[0].kill()
        assert pod.members[1].wait(200) != 0
    resumed = processes.criticr(*train, env=os.environ | {"JAX_NUM_CPU_DEVICES": "3"})
    assert stopped < int(re.search(r"Resuming after step (\d+) of 21", resumed.stderr)[1]) < 21
    assert_same_run(run, one_device)


def test_a_bad_line_that_one_process_reads_stops_both(recipe, tmp_path):
    pairs = tiny.write_lines(tmp_path / "p.jsonl", [*tiny.pair_rows(3), {"query": "w1", "pos": []}])
    train = "train", "--recipe", recipe, "--pairs", pairs, "--out", tmp_path / "run"
    with Pod(processes.command(*train)) as pod:
        first, second = pod.finish(2)
    # The first process never parsed that line.
    assert "train: Process 1 failed: " in first and "p.jsonl, line 4" in first
    assert f"train: {pairs}, line 4" in second


def test_a_full_disk_names_the_file_and_training_resumes(recipe, one_device, tmp_path):
    run = tmp_path / "run"
    train = "train", "--recipe", recipe, "--out", run
    weights = (one_device / "base/model.safetensors").stat().st_size
    assert re.search(
        r"base/\S*model\.safetensors.*File too large", on_full_disk(weights // 2, *train)
    )
    # Orbax groups arrays into files by chance, so the limit lies below its metadata's size.
    error = on_full_disk(2**13, *train, once_logged_by="criticr_jax.training.embedder_training")
    assert re.search(r"checkpoints/7 could not be saved.*File too large", error)
    processes.criticr(*train)
    assert_same_run(run, one_device)


def test_a_half_written_checkpoint_is_named_and_the_one_before_resumes(
    recipe, one_device, tmp_path
):
    run = shutil.copytree(one_device, tmp_path / "run")
    tiny.edit_json(run / "criticr.json", result=None)
    files = [path for path in (run / "checkpoints/21").rglob("*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    settings = json.loads(recipe.read_text())
    # As a kill leaves an old step that was being deleted.
    half_deleted = shutil.copytree(run / "checkpoints/14", run / "checkpoints/3")
    shutil.rmtree(half_deleted / "metrics")
    with pytest.raises(
        CriticrError, match=rf"{largest.name} is missing.*delete \S+checkpoints/21 "
    ):
        criticr_jax.train(**settings, out=run)
    shutil.rmtree(run / "checkpoints/21")
    criticr_jax.train(**settings, out=run)
    assert not half_deleted.exists()
    assert_same_run(run, one_device)
