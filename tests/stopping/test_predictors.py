import jax
import numpy as np
import pytest
import sentence_transformers
import torch
import transformers

from criticr_jax.data.hosts import ALONE
from criticr_jax.models.inference import Runner
from criticr_jax.models.regressor import Regressor, write_untrained
from criticr_jax.models.settings import ComputeSettings
from criticr_jax.stopping.features import FEATURES
from criticr_jax.stopping.head_fitting import Wanted, fit_heads
from criticr_jax.stopping.relations import MARKERS
from criticr_jax.stopping.settings import StopperSettings
from criticr_jax.training.checkpoints import Checkpoints
from criticr_jax.training.regression import train_regressor
from tests import tiny

PAIRS = [
    (question, f"[PREV] {thought} [SEP] [CURR_SUBQ] w3")
    for question, thought in zip(tiny.texts(24, 6), tiny.texts(24, 30, seed=1), strict=True)
]
TARGETS = np.random.default_rng(0).uniform(-1, 1, (24, 2))
TARGETS[::5, 0] = np.nan


@pytest.fixture(scope="module")
def untrained(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("untrained")
    write_untrained(model, out, MARKERS, {"utility": 0.1, "quality": 0.4}, seed=0)
    return out


@pytest.fixture(scope="module")
def in_pytorch(untrained):
    """The predictions after the paper's three steps, on one sequence with token type 0."""
    network = transformers.AutoModelForSequenceClassification.from_pretrained(untrained).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(untrained)
    batch = tokenizer([" [SEP] ".join(pair) for pair in PAIRS], padding=True, return_tensors="pt")
    assert not batch.token_type_ids.any() and tokenizer.unk_token_id not in batch.input_ids
    assert tokenizer.tokenize("[CURR_SUBQ]") == ["[CURR_SUBQ]"]
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3, weight_decay=0)
    targets, before = torch.tensor(TARGETS).float(), network(**batch).logits.detach().numpy()
    for _ in range(3):
        optimizer.zero_grad()
        ((network(**batch).logits - targets)[~targets.isnan()] ** 2).mean().backward()
        optimizer.step()
    after = network(**batch).logits.detach().numpy()
    assert np.abs(after - before).max() > 0.02
    return after


@pytest.mark.parametrize(("devices", "sharding"), [(1, "data"), (8, "full")])
def test_a_regressor_trains_as_in_pytorch_on_any_devices_and_exports_to_cross_encoder(
    untrained, in_pytorch, tmp_path, monkeypatch, devices, sharding
):
    chosen = jax.devices()[:devices]
    monkeypatch.setattr(jax, "devices", lambda *_: chosen)
    settings = StopperSettings(
        trajectories="t",
        out=tmp_path,
        regressor_learning_rate=1e-3,
        tokens_per_chunk=64,
        sharding=sharding,
    )
    regressor = Regressor(untrained, ComputeSettings(precision="float32"))
    tokens, training = regressor.tokenize(PAIRS), settings.training(shared=False)
    outcome = train_regressor(regressor.model, tokens, TARGETS, training, tmp_path, ALONE)
    assert (outcome["steps"], outcome["layout"]["parts"]) == (3, devices)
    with Checkpoints(tmp_path, read_only=True) as checkpoints:
        checkpoints.restore_into(regressor.model, 3)
    regressor.save(untrained, tmp_path / "model")

    ours = Runner(Regressor(tmp_path / "model", ComputeSettings(precision="float32")).model)(tokens)
    np.testing.assert_allclose(ours, in_pytorch, atol=2e-5)
    theirs = sentence_transformers.CrossEncoder(str(tmp_path / "model"), device="cpu").predict(
        PAIRS
    )
    np.testing.assert_allclose(theirs, ours, atol=1e-5)


def test_each_head_learns_from_its_own_features_and_window_alone():
    random, rows = np.random.default_rng(0), 6000
    values, numbers = random.normal(5, 3, (rows, len(FEATURES))), np.tile([1, 2, 3], rows // 3)
    prob = values[:, FEATURES.index("prob")]
    prob[random.random(rows) < 0.1] = np.nan
    known = np.nan_to_num((prob - 5) / 3)
    targets = {"quality": np.abs(known), "utility": np.roll(known, 1) * (numbers > 1)}
    targets["gain"] = np.where(numbers == 3, np.nan, 0.5 + 0.01 * known)
    wanted = {
        "bent": Wanted(("think_sim", "prob"), 1, "quality"),
        "blind": Wanted(("think_sim",), 3, "quality"),
        "remembers": Wanted(("prob",), 3, "utility"),
        "forgets": Wanted(("prob",), 1, "utility"),
        "faint": Wanted(("prob",), 1, "gain"),
    }
    fitted = {target: of[:4500] for target, of in targets.items()}
    heads = fit_heads(
        [*wanted.values()], values[:4500], numbers[:4500], np.arange(4500) // 3, fitted, 0
    )

    def explained(name):
        actual = targets[wanted[name].target][4500:]
        errors = heads[wanted[name]](values[4500:], numbers[4500:]) - actual
        return 1 - np.nanmean(errors**2) / np.nanvar(actual)

    assert min(map(explained, ("bent", "remembers", "faint"))) > 0.97
    assert max(map(explained, ("blind", "forgets"))) < 0.02
    assert [np.shape(kernel) for kernel, _ in heads[wanted["remembers"]].layers] == [
        (1, 6, 16),
        (1, 16, 8),
        (1, 8, 1),
    ]
