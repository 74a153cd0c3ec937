"""The programs and scripts in `train/` and `infer/`, with stand-ins for the commands they call."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import criticr_jax
from criticr_jax.data.trajectory_files import read_trajectories
from tests import processes, tiny
from tests.mock_llm import MockServer
from tests.processes import Pod

TRAIN = Path(__file__).parent.parent / "train"
INFER = TRAIN.with_name("infer")


def launch(folder, stand_ins, *arguments):
    for name, body in stand_ins.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    environment["SLURM_SUBMIT_DIR"] = str(TRAIN.parent)
    return subprocess.run(arguments, env=environment, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(("status", "after"), [(0, ""), (2, ""), (143, "requeue 7\n")])
@pytest.mark.parametrize("script", [TRAIN / "slurm.sh", INFER / "slurm_array.sh"])
def test_slurm_queues_the_job_again_only_after_sigterm(tmp_path, script, status, after):
    stand_ins = {"srun": 'while [[ $1 == --* ]]; do shift; done; "$@"', "scontrol": 'echo "$@"'}
    done = launch(tmp_path, stand_ins, script, "sh", "-c", f"echo ran; exit {status}")
    assert (done.returncode, done.stdout) == (status, f"ran\n{after}")


def test_the_tpu_script_copies_the_project_and_passes_arguments_as_they_are(tmp_path):
    stand_ins = {
        "gcloud": """[[ $* == *"--zone=z --worker=all" ]] || exit 9
            if [[ $4 == scp ]]; then cp "$5" "${6#pod:}"; else bash -c "${6#--command=}"; fi""",
        "python3": "mkdir -p .venv/bin; touch .venv/bin/activate",
    }
    awkward = "Instruct: $HOME; 'a'\nQuery: "
    done = launch(tmp_path, stand_ins, TRAIN / "tpu_pod.sh", "pod", "z", "printf", "%s|", awkward)
    assert (done.returncode, done.stdout) == (0, f"{awkward}|")
    for name in ("setup.cfg", "train/index.py", "criticr_jax/training/model_card.md.jinja"):
        assert (tmp_path / "criticr" / name).is_file()


def test_two_hosts_index_as_one_does_from_a_runs_recipe(model, corpus, index, tmp_path):
    recipe = {"model": "other", "reasoner": "builtin", "precision": "float32", "shard_rows": 60}
    path = tiny.write_lines(tmp_path / "recipe.yaml", [recipe])
    program = sys.executable, TRAIN / "index.py", path, corpus, tmp_path / "index", "--model", model
    with Pod(program, slurm=True) as pod:
        pod.finish()
    vectors = np.concatenate(list(map(np.load, sorted(tmp_path.glob("index/vectors/*")))))
    np.testing.assert_allclose(vectors, np.load(index / "vectors/000000.npy"), atol=1e-6)


@pytest.mark.parametrize("fails", [False, True])
def test_eight_gpus_serves_what_its_recipe_names_and_stops_it(tmp_path, fails):
    (tmp_path / ".venv-vllm/bin").mkdir(parents=True)
    stand_ins = {
        ".venv-vllm/bin/vllm": f"""(({int(fails)})) && [[ $6 == 8102 ]] && exit 1
            echo "$$ $CUDA_VISIBLE_DEVICES $2 http://$4:$6/v1 $8" >part$6; mv part$6 $6.served
            exec sleep 60""",
        "curl": 'url=${!#}; url=${url##*:}; test -f "${url%/health}.served"',
    }
    command = "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exit 143"
    done = launch(tmp_path, stand_ins, INFER / "eight_gpus.sh", *command)
    recipe = criticr_jax.read_recipe(TRAIN.with_name("configs") / "eight-gpus.yaml", "run")
    served = [path.read_text().split() for path in sorted(tmp_path.glob("*.served"))]
    assert [line[1:] for line in served] == [
        ["0", recipe["reasoner"], recipe["reasoner_url"][0], "1"],
        ["1", recipe["reasoner"], recipe["reasoner_url"][1], "1"],
        ["2,3,4,5", recipe["critic"], recipe["critic_url"], "4"],
    ][: 3 - fails]
    expected = (1, "") if fails else (143, f"{recipe['driver_devices']}\n")
    assert (done.returncode, done.stdout) == expected
    assert not any(psutil.pid_exists(int(line[0])) for line in served)


def test_an_arrays_tasks_collect_one_run_and_ask_answers(corpus, tmp_path):
    criticr_jax.index(kind="bm25", corpus=corpus, out=(index := tmp_path / "index"))
    questions = tiny.write_lines(tmp_path / "q.jsonl", rows := tiny.question_rows(9))
    with MockServer("m", context=None) as server:
        recipe = {"extends": str(TRAIN.with_name("configs") / "hosted.yaml")}
        recipe |= {"reasoner": "m", "reasoner_url": server.url}
        path = tiny.write_lines(tmp_path / "recipe.yaml", [recipe])
        tasks = [
            subprocess.Popen(
                [sys.executable, INFER / "collect.py", path, index, tmp_path / "out", questions],
                env=os.environ | {"SLURM_ARRAY_TASK_ID": task, "SLURM_ARRAY_TASK_COUNT": "2"},
            )
            for task in "01"
        ]
        assert [task.wait(120) for task in tasks] == [0, 0]
        asked = processes.criticr(path, index, program=[INFER / "ask.py"], input="w2 w5\n\nw1 w7\n")
    answers = {run.id: [run.answer] for run in read_trajectories([tmp_path / "out"])}
    assert answers == {row["id"]: row["golden_answers"] for row in rows}
    assert asked.stdout == "w5\nw7\n"
