import os
import re
import shutil
import subprocess
import sys

import pytest

import criticr_jax
from criticr_jax import cli
from criticr_jax.commands import COMMANDS
from tests import records, tiny
from tests.data.test_layouts import WITH_PARAGRAPHS
from tests.data.test_tables import workbook
from tests.manual import PAGES, ROOT, blocks, commands
from tests.mock_llm import MockServer

NOT_SETTINGS = "command", "recipe", "completion", "version"


@pytest.fixture
def files(model, corpus, passages, tmp_path, monkeypatch):
    """What the manual takes its reader to have."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "sentence-transformers/all-MiniLM-L6-v2")
    shutil.copy(corpus, "corpus.jsonl")
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents/a.md").write_text("\n\n".join(passages[:40]))
    (tmp_path / "questions.xlsx").write_bytes(workbook(s=[["Question", "Answer"], ["w1", "w2"]]))
    (tmp_path / "fragen.csv").write_bytes("Frage;Antwort\nw1 ä;b".encode("cp1252"))
    for split in ("train", "dev"):
        tiny.write_json(tmp_path / f"hotpot_{split}.json", [WITH_PARAGRAPHS["hotpotqa"]])
    (tmp_path / "trajectories").mkdir()
    run = records.trajectory(searches=[records.search(("a", "no"), ("b", "yes"))])
    records.write(tmp_path / "trajectories/trajectories.jsonl", [run])
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if list(commands(page))])
def test_every_command_line_is_valid(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for words in commands(page):
        words = [word.replace("URL", "http://127.0.0.1/v1") for word in words]
        flags = vars(cli.make_parser().parse_args([word for word in words if word != "..."]))
        command, recipe, *_ = (flags.pop(n, None) for n in NOT_SETTINGS)
        settings = (criticr_jax.read_recipe(recipe, command) if recipe else {}) | flags
        config = COMMANDS[command].config
        required = (name for name, field in config.model_fields.items() if field.is_required())
        config(**(dict.fromkeys(required, "x") if "..." in words else {}) | settings)


def test_the_commands_for_training_search_and_your_own_data_run(files):
    def write(body, choice):
        word = body["messages"][0]["content"].split()[-12]
        return choice | {"message": {"content": f"<question>?!x</question><answer>{word}</answer>"}}

    pages = "docs/training.md", "docs/search.md", "docs/data.md"
    with MockServer("MODEL", context=None) as server:
        server.rewrite = write
        for words in (words for page in pages for words in commands(page) if words[0] != "run"):
            assert cli.main([word.replace("URL", server.url) for word in words]) == 0, words


# The stopper's example runs where a stopper is fitted.
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") and "stopping" not in p])
def test_the_python_runs(page, files, index, llm, capsys):
    tiny.write_lines(files / "pairs.jsonl", tiny.pair_rows(8))
    if page != "README.md":
        (files / "index").symlink_to(index)
    with MockServer(llm) as server:
        for code in blocks(page, "python"):
            exec(code, names := {"MODEL": llm, "URL": server.url})
    printed = {"README.md": "a.md#", "docs/collecting.md": "Emma? ['Who wrote Emma?']"}.get(page)
    assert printed in capsys.readouterr().out if printed else len(names["hits"][0]) == 3


def test_a_type_checker_takes_the_readme_and_finds_mistakes(tmp_path):
    mistakes = "criticr_jax.demo(seed='1')\ncriticr_jax.demo(sed=1)\n"
    (tmp_path / "user.py").write_text(blocks("README.md", "python")[0] + mistakes)
    command = [sys.executable, "-m", "mypy", "--follow-imports=skip", "--ignore-missing-imports"]
    stub = ROOT / "criticr_jax/__init__.pyi"
    done = subprocess.run([*command, "user.py", stub], cwd=tmp_path, capture_output=True, text=True)
    assert re.findall(r"error:.*\[(.*)\]", done.stdout) == ["arg-type", "call-arg"], done.stdout


def test_the_written_references_are_up_to_date():
    code = "import reference as r; assert all(p.read_text() == f() for p, f in r.FILES.items())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tools")])}
    done = subprocess.run([sys.executable, "-c", code], env=environment)
    assert done.returncode == 0, "Run tools/reference.py."


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / name if name else ROOT / page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in slugs, (name, anchor)
