import shutil

import jax
import numpy as np
import pytest
import torch
import transformers

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.data.folders import read_json
from criticr_jax.data.pairs import read_pairs
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.settings import ModelSettings
from criticr_jax.training import checkpoints, loop
from criticr_jax.training.curves import read_curves
from criticr_jax.training.examples import index_pairs, split_by_question
from criticr_jax.training.settings import TrainingSettings
from criticr_jax.training.update import Update
from tests import tiny
from tests.training.gradients import oracle_loss

SETTINGS = {
    "epochs": 3,
    "batch_size": 16,
    "learning_rate": 1e-3,
    "temperature": 0.02,
    "precision": "float32",
    "validation_fraction": 0,
}


@pytest.fixture
def pairs(tmp_path):
    return tiny.write_lines(tmp_path / "pairs.jsonl", tiny.pair_rows(64))


@pytest.fixture
def use_devices(monkeypatch):
    devices = jax.devices()

    def use(count):
        for name in ("devices", "local_devices"):
            monkeypatch.setattr(jax, name, lambda *_, **__: devices[:count])

    use(1)
    return use


def exported(run):
    criticr_jax.export(checkpoint=run, out=run.with_suffix(".model"))
    return tiny.read_tensors(run.with_suffix(".model"))


def curve(run, name):
    return read_curves(run / "tensorboard")[name]


def interrupted_at(step, monkeypatch, **settings):
    update = Update.__call__

    def stop(self, state, batch, number):
        if number == step:
            raise KeyboardInterrupt
        return update(self, state, batch, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Update, "__call__", stop)
        criticr_jax.train(**settings, checkpoint_seconds=0)


def assert_weights_close(actual, expected, tolerance):
    for name, weight in expected.items():
        # A key bias has no true gradient, and Adam magnifies its rounding.
        if not name.endswith("key.bias"):
            np.testing.assert_allclose(actual[name], weight, atol=tolerance, err_msg=name)


def test_fewer_rows_than_a_batch_train_as_a_pytorch_loop_does(tmp_path, use_devices):
    model = tiny.write_embedder(tmp_path, hidden_dropout_prob=0)
    pairs = tiny.write_lines(tmp_path / "pairs.jsonl", tiny.pair_rows(9))
    settings = SETTINGS | {"epochs": 10, "weight_decay": 0.5, "warmup_fraction": 0.2}
    assert (
        criticr_jax.train(model=model, pairs=pairs, out=tmp_path / "run", **settings)["steps"] == 10
    )

    reference = tiny.reference(model)
    groups = [
        {
            "params": [p for p in reference.parameters() if p.ndim == dimensions],
            "weight_decay": decay,
        }
        for dimensions, decay in ((1, 0), (2, 0.5))
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, 10)
    for _ in range(10):
        oracle_loss(reference, [pair for _, pair in read_pairs(pairs)]).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    expected = {name: p.detach().numpy() for name, p in reference[0].auto_model.named_parameters()}
    assert_weights_close(exported(tmp_path / "run"), expected, 3e-5)
    assert curve(tmp_path / "run", "train/negatives_per_query")[0][1] == pytest.approx(8 + 12 / 9)


def test_an_interrupted_run_ends_as_an_unbroken_one(
    model, pairs, tmp_path, monkeypatch, use_devices
):
    settings = SETTINGS | {"model": model, "pairs": pairs}
    criticr_jax.train(**settings, out=tmp_path / "unbroken")
    expected = exported(tmp_path / "unbroken")

    run = tmp_path / "resumed"
    interrupted_at(7, monkeypatch, **settings, out=run)
    (run / "checkpoints/7.orbax-checkpoint-tmp/arrays").mkdir(parents=True)
    criticr_jax.train(**settings, out=run)
    for name, weight in exported(run).items():
        np.testing.assert_array_equal(weight, expected[name])
    assert curve(run, "train/loss") == curve(tmp_path / "unbroken", "train/loss")
    with pytest.raises(CriticrError, match="epochs was 3 and is now 4"):
        criticr_jax.train(**settings | {"epochs": 4}, out=run)

    use_devices(8)
    interrupted_at(7, monkeypatch, **settings, sharding="full", out=tmp_path / "moved")
    use_devices(2)
    criticr_jax.train(**settings, out=tmp_path / "moved")
    assert_weights_close(exported(tmp_path / "moved"), expected, 3e-5)


def test_stella_trains_with_each_pairs_instruction_and_exports_the_usual_one(tmp_path, use_devices):
    model = tiny.write_stella(tmp_path / "stella", hidden_dropout_prob=0)
    rows = [row | {"instruction": f"w{min(n, 2)} w9"} for n, row in enumerate(tiny.pair_rows(6))]
    # Under another instruction it is still the same query, whose positives are both right.
    rows[1]["query"] = rows[0]["query"]
    pairs, run = tiny.write_lines(tmp_path / "pairs.jsonl", rows), tmp_path / "run"
    criticr_jax.train(model=model, pairs=pairs, out=run, **SETTINGS | {"epochs": 1})

    def embed(texts):
        return torch.tensor(tiny.reference(model).encode(texts, normalize_embeddings=True))

    queries = embed([f"Instruct: {row['instruction']}\nQuery: {row['query']}" for row in rows])
    logits = queries @ embed([row["pos"][0] for row in rows]).T
    logits[0, 1] = logits[1, 0] = -torch.inf
    losses = [
        (torch.cat([own, *([embed(row["neg"]) @ query] if row["neg"] else [])]) / 0.02).logsumexp(0)
        for own, query, row in zip(logits, queries, rows, strict=True)
    ]
    expected = (torch.stack(losses) - logits.diagonal() / 0.02).mean().item()
    assert curve(run, "train/loss")[0][1] == pytest.approx(expected, rel=1e-4)
    exported(run)
    prompts = read_json(run.with_suffix(".model") / "config_sentence_transformers.json")["prompts"]
    assert prompts["query"] == "Instruct: w2 w9\nQuery: "


@pytest.mark.parametrize(("pairs", "epochs"), [(5, 5), (640, 5), (1100, 3), (3200, 1), (10**6, 1)])
def test_few_pairs_get_more_epochs(pairs, epochs):
    assert TrainingSettings().epochs_for(pairs) == epochs
    assert TrainingSettings(epochs=2).epochs_for(pairs) == 2


def test_duplicates_run_the_announced_steps(model, tmp_path, use_devices):
    pairs = tiny.write_lines(tmp_path / "pairs.jsonl", tiny.pair_rows(2) * 25)
    result = criticr_jax.train(model=model, pairs=pairs, out=tmp_path / "run", **SETTINGS)
    assert result["steps"] == 9
    assert [step for step, _ in curve(tmp_path / "run", "train/loss")] == list(range(1, 10))


def test_mixed_lengths_compile_one_step_and_cut_texts_are_counted(
    model, tmp_path, caplog, use_devices
):
    rows = [*tiny.pair_rows(47), {"query": "w1", "pos": ["w2 " * 99]}]
    pairs = tiny.write_lines(tmp_path / "pairs.jsonl", rows)
    with jax.log_compiles():
        result = criticr_jax.train(model=model, pairs=pairs, out=tmp_path / "run", **SETTINGS)
    assert (caplog.text.count("Compiling jit(update)"), result["truncated_texts"]) == (1, 1)
    assert result["steps"] > 5


def test_the_best_epoch_is_kept_and_exported(model, pairs, tmp_path, monkeypatch, use_devices):
    losses, measure = iter([0.5, 0.2, 0.4, 0.3]), loop._mean_loss
    measured = []
    monkeypatch.setattr(loop, "_mean_loss", lambda b: measured.append(measure(b)) or next(losses))
    run, settings = tmp_path / "run", SETTINGS | {"epochs": 4, "validation_fraction": 0.25}
    interrupted_at(11, monkeypatch, model=model, pairs=pairs, out=run, **settings)
    result = criticr_jax.train(model=model, pairs=pairs, out=run, **settings)
    assert [epoch["validation_loss"] for epoch in result["epochs"]] == [0.5, 0.2, 0.4, 0.3]
    assert sorted(int(path.name) for path in (run / "checkpoints").iterdir()) == [6, 10, 12]
    assert (
        criticr_jax.export(checkpoint=run, out=tmp_path / "best")["step"]
        == result["best_step"]
        == 6
    )
    all_pairs = [pair for _, pair in read_pairs(pairs)]
    questions = index_pairs(read_pairs(pairs), Embedder(ModelSettings(model=model))).questions
    rows = split_by_question(questions, 0.25, seed=42)[1]
    loss = oracle_loss(tiny.reference(tmp_path / "best").eval(), [all_pairs[row] for row in rows])
    assert loss.item() == pytest.approx(measured[1], rel=1e-4)


def test_a_run_that_diverges_stops_and_saves_nothing_of_it(model, pairs, tmp_path, use_devices):
    settings = SETTINGS | {"learning_rate": 1e30, "warmup_fraction": 0}
    with pytest.raises(CriticrError, match=r"stopped at step 2.*nan.*--learning-rate"):
        criticr_jax.train(model=model, pairs=pairs, out=tmp_path / "run", **settings)
    with pytest.raises(CriticrError, match="no checkpoint yet"):
        criticr_jax.export(checkpoint=tmp_path / "run", out=tmp_path / "model")


def test_a_failed_last_save_fails_the_run(model, pairs, tmp_path, monkeypatch, use_devices):
    handler = checkpoints.ocp.handlers.JsonCheckpointHandler

    async def fail(*_, **__):
        raise OSError("No space left on device")

    settings = SETTINGS | {"epochs": 1, "model": model, "pairs": pairs, "out": tmp_path / "run"}
    with monkeypatch.context() as patch, pytest.raises(CriticrError, match="could not be saved"):
        patch.setattr(handler, "_save_fn", fail)
        criticr_jax.train(**settings)
    assert criticr_jax.train(**settings)["best_step"] == 4


def test_a_checkpoint_exports_without_its_base_model(model, pairs, tmp_path, use_devices):
    copy = shutil.copytree(model, tmp_path / "base")
    criticr_jax.train(model=copy, pairs=pairs, out=tmp_path / "run", **SETTINGS | {"epochs": 1})
    shutil.rmtree(copy)
    assert (
        exported((tmp_path / "run").rename(tmp_path / "moved")).keys()
        == tiny.read_tensors(model).keys()
    )
