import gzip
import shutil
import types

import pytest

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.data import corpus_sample
from criticr_jax.data.settings import CorpusFiles
from criticr_jax.models import machine
from criticr_jax.retrieval.scann_parts import scann_is_installed
from tests import processes, tiny

STELLA_WEIGHTS = 4 * 434_139_136


@pytest.fixture
def recipe(model, corpus, tmp_path):
    questions = tiny.write_lines(tmp_path / "q.jsonl", tiny.question_rows(50))
    return {"model": model, "corpus": corpus, "questions": questions, "reasoner": "builtin"}


@pytest.fixture
def huge_model(model, tmp_path):
    """Stella's sizes, and no weights."""
    folder = shutil.copytree(model, tmp_path / "stella", ignore=lambda *_: ["model.safetensors"])
    tiny.write_json(folder / "config.json", tiny.STELLA_CONFIG)
    return folder


def test_the_papers_run_is_planned_for_another_machine_without_weights(
    recipe, huge_model, tmp_path
):
    recipe |= {"model": huge_model, "reasoner": "an/llm", "reasoner_url": "http://127.0.0.1:1/v1"}
    recipe |= {"assume_passages": 21_000_000, "assume_platform": "gpu", "assume_host_gib": 1000}
    plan = criticr_jax.plan(**recipe, assume_devices_per_host=8, assume_device_gib=60)
    index, collect, train, export = plan["stages"].values()
    assert (index["kind"], index["storage"], plan["problems"]) == ("exact", "float16", [])
    assert 21e6 * 2048 < index["disk"] < 21e6 * 2300 and plan["disk"] > 2 * index["disk"]
    assert 21e6 * 2048 / 8 < collect["device_memory"] < 10 * 2**30
    assert train["device_memory"] > 4 * export["disk"] == 4 * STELLA_WEIGHTS
    # 40 questions are collected with the critic, and 10 by five systems, two of which have it.
    assert plan["llm_calls"]["reasoner"] == {"expected": 90 * 3, "most": 90 * 11}
    assert plan["llm_calls"]["refiner"]["most"] == 60 * 10 * 2

    # Beside an offline engine, and on a TPU pod, the accelerators cannot hold the vectors.
    for change in ({"reasoner_url": None}, {"assume_platform": "tpu", "assume_hosts": 4}):
        other = criticr_jax.plan(**recipe | change, assume_devices_per_host=8, assume_device_gib=60)
        assert other["stages"]["collect"]["search_on"] == "cpu"
        assert other["stages"]["index"]["kind"] == ("scann" if scann_is_installed() else "exact")
    small = criticr_jax.plan(**recipe, assume_devices_per_host=1, assume_device_gib=6)
    assert [problem.split()[0] for problem in small["problems"]] == ["train"]


def test_a_full_disk_is_a_problem_but_finished_work_is_not_counted_twice(
    recipe, tmp_path, monkeypatch
):
    needed = criticr_jax.plan(**recipe)["disk"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=needed - 10))
    assert "of disk" in criticr_jax.plan(**recipe, out=tmp_path / "run")["problems"][0]
    tiny.write_json(tmp_path / "run/work.json", "x" * 20)
    assert not criticr_jax.plan(**recipe, out=tmp_path / "run")["problems"]


def test_run_refuses_at_once_what_cannot_fit(recipe, huge_model, tmp_path):
    tiny.edit_json(huge_model / "config.json", num_hidden_layers=24_000)
    recipe |= {"model": huge_model, "out": tmp_path / "run"}
    with pytest.raises(CriticrError, match=r"train needs about \d{4}.* on a host.*--no-check-res"):
        criticr_jax.run(**recipe)
    assert not (tmp_path / "run").exists()
    flags = [part for name, value in recipe.items() for part in (f"--{name}", value)]
    printed = processes.criticr("plan", *flags).stdout
    assert "Each host" in printed and "train needs about" in printed and "It fits" not in printed


@pytest.mark.parametrize(
    ("line", "root", "limit", "used"),
    [
        ("0::/job/step", "", "memory.max", "anon"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_free_memory_is_within_the_jobs_limit(tmp_path, monkeypatch, line, root, limit, used):
    (tmp_path / "own").write_text(f"3:cpu:/other\n{line}\n")
    for group, most in (("job", 1000), ("job/step", "max")):
        (folder := tmp_path / root / group).mkdir(parents=True)
        (folder / limit).write_text(f"{most}\n")
        (folder / "memory.stat").write_text(f"file 900\n{used} 300\n")
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_ALL_GROUPS", tmp_path)
    assert machine.free_host_memory() == 700


@pytest.mark.parametrize("name", ["corpus.jsonl", "corpus.jsonl.gz"])
def test_a_large_corpus_is_sized_from_its_beginning(tmp_path, monkeypatch, name):
    rows = [{"id": f"{n:06}", "contents": text} for n, text in enumerate(tiny.texts(60_000))]
    contents = tiny.write_lines(path := tmp_path / name, rows).read_bytes() + b"not JSON\n"
    path.write_bytes(gzip.compress(contents, 1) if name.endswith("gz") else contents)
    monkeypatch.setattr(corpus_sample, "_MOST_BYTES_READ", path.stat().st_size // 2)
    sample = corpus_sample.sample_corpus(CorpusFiles(corpus=path))
    assert sample.rows == pytest.approx(60_000, rel=0.15)
    assert sample.bytes_per_row == pytest.approx(len(contents) / 60_000, rel=0.1)
