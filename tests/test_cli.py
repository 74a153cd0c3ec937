import configparser
import json
import subprocess
from pathlib import Path

import pytest

import criticr_jax
from criticr_jax.arms import design_experiment
from criticr_jax.commands import COMMANDS
from criticr_jax.configs import RunConfig
from criticr_jax.training.settings import TrainConfig
from tests import processes, tiny

ROOT = Path(__file__).parent.parent


def test_every_command_is_a_public_function_whose_settings_have_help():
    for name, command in COMMANDS.items():
        assert getattr(criticr_jax, name.replace("-", "_")) is command.function
        assert all(field.description for field in command.config.model_fields.values()), name
    assert "--eval-questions" in processes.criticr("run", "--help").stdout


def test_version_flag_prints_the_version_in_setup_cfg():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert processes.criticr("--version").stdout == f"criticr {setup['metadata']['version']}\n"


def test_json_is_alone_on_standard_output_and_flags_override_a_recipe(index, tmp_path):
    questions = tiny.write_lines(tmp_path / "q.jsonl", tiny.question_rows(2))
    (recipe := tmp_path / "recipe.yaml").write_text(f"k: 5\nindex: {index}\n")
    done = processes.criticr(
        "search", "--recipe", recipe, "--questions", questions, "--k", 2, "--json"
    )
    assert [[list(hit) for hit in hits] for hits in json.loads(done.stdout)] == [
        [["id", "score", "contents"]] * 2
    ] * 2


@pytest.mark.parametrize(
    ("arguments", "recipe", "message"),
    [
        (["train", "--pairs", "p", "--out", "o"], None, "model is required: give --model"),
        (["search", "--index", "i", "--query", "q", "--k", "0"], None, "Bad value for k"),
        (["search", "--index", "i"], None, "either --query or --questions"),
        (["eval", "--trajectories", "absent"], None, "absent does not exist"),
        (["run", "recipe.yaml"], "epoch: 2", "Unknown setting epoch. Did you mean epochs?"),
        (["run", "recipe.yaml"], "k: 1\nepochs: [", "line 2"),
        (
            ["run", "--reasoner-url", "http://me:secret@127.0.0.1/v1"],
            None,
            "may not carry a password",
        ),
        (["train", "--model", "m", "--pairs", "p", "--out", "lr[1]"], None, "without [, * or ?"),
        (["search", "--index", "i", "--query", "caf\udce9"], None, "Bad value for query"),
        (["index", "--epochs", "2"], None, "unrecognized arguments: --epochs"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(tmp_path, arguments, recipe, message):
    (tmp_path / "recipe.yaml").write_text(recipe or "")
    done = processes.criticr(*arguments, status=2, cwd=tmp_path)
    assert message in done.stderr and "secret" not in done.stderr and not done.stdout


RUN_RECIPES = [
    path for path in sorted(ROOT.glob("configs/**/*.yaml")) if path.parent.name != "stopping"
]


@pytest.mark.parametrize("path", RUN_RECIPES, ids=lambda path: path.name)
def test_recipes_are_valid(path):
    given = {"corpus": "c", "questions": "q", "out": "o", "reasoner": "r"}
    recipe = criticr_jax.read_recipe(path, "run")
    assert "baseline" in design_experiment(RunConfig(**given | recipe)).arms
    for_training = criticr_jax.read_recipe(path, "train")
    assert TrainConfig(**for_training, pairs="p", out="o").model == recipe["model"]


@pytest.mark.parametrize("agent", ["search-r1", "r1-searcher"])
def test_a_stopping_recipe_serves_each_of_its_commands(agent):
    def read(command, **given):
        recipe = criticr_jax.read_recipe(ROOT / f"configs/stopping/{agent}.yaml", command)
        return COMMANDS[command].config(**recipe, **given, out="o")

    assert read("index", corpus="c").query_prompt == "query: "
    collecting = read("collect", questions="q", index="i")
    assert (collecting.probe, collecting.protocol, collecting.k) == (True, agent, 3)
    assert read("fit-stopper", trajectories="t").thresholds == [0.3, 0.2]


def test_help_loads_no_heavy_library():
    code = """if True:
        import contextlib, sys, criticr_jax.cli
        with contextlib.suppress(SystemExit):
            criticr_jax.cli.main(["run", "--help"])
        print({"numpy", "jax", "fsspec", "aiohttp", "rich"} & set(sys.modules))"""
    assert processes.python(code).endswith("set()\n")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("fit", "fit-stopper"), ("index --reca", "--recall-target"), ("index --kind b", "bm25")],
)
def test_bash_completes_commands_flags_and_choices(tmp_path, typed, offered):
    (tmp_path / "script").write_text(processes.criticr("--completion", "bash").stdout)
    ask = f"""source ./script; COMP_WORDS=(criticr {typed}); COMP_CWORD={len(typed.split())}
        $(complete -p criticr | sed -E 's/.*-F ([^ ]*).*/\\1/'); echo "${{COMPREPLY[@]}}" """
    done = subprocess.run(["bash", "-c", ask], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == [offered], done.stderr
