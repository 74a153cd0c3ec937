"""What is stored does not follow the names or the number of Python's fields."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

from criticr_jax.agent.serialization import serialize_agent_settings
from criticr_jax.agent.settings import AgentSettings, Connections
from criticr_jax.models import serialization as models
from criticr_jax.models.description import describe
from criticr_jax.models.encoder_config import EncoderConfig
from criticr_jax.models.settings import ModelSettings
from criticr_jax.stopping import serialization as stopping
from criticr_jax.stopping.rules import Cap, FourState, LittleToGain
from criticr_jax.stopping.settings import PredictorSettings, RuleSettings
from criticr_jax.training import checkpoint_keys
from criticr_jax.training import serialization as training
from criticr_jax.training.settings import (
    IndexMiningSettings,
    MemorySettings,
    MiningSettings,
    TrainingSettings,
)
from tests.stored.test_release_0_4_0 import RELEASE, read_manifest

MODEL_SETTINGS = ModelSettings(model="model", max_length=24, query_prompt="query: ")
DESCRIPTION = describe(RELEASE / "model", MODEL_SETTINGS)
# A serializer, a value for it, and the fields that it leaves out on purpose.
SETTINGS = [
    (models.serialize_overrides, MODEL_SETTINGS, {"model", "precision", "kernels"}),
    (
        serialize_agent_settings,
        AgentSettings(reasoner="llm"),
        # The templates' text is stored, in place of their paths.
        {*Connections.model_fields, "prompt_template", "judge_template", "refiner_template"},
    ),
    (
        training.serialize_mining_settings,
        MiningSettings(),
        {*IndexMiningSettings.model_fields, "correct", "rewritten_queries"},
    ),
    (training.serialize_index_mining_settings, IndexMiningSettings(), set()),
    (
        training.serialize_training_settings,
        TrainingSettings(),
        {*MemorySettings.model_fields, "checkpoint_seconds"},
    ),
    (stopping.serialize_predictor_settings, PredictorSettings(), {"kernels"}),
    (stopping.serialize_rule_settings, RuleSettings(), set()),
]
DATACLASSES = [
    (
        models.serialize_encoder_config,
        DESCRIPTION.encoder,
        {"dropout", "attention_output_dropout"},
    ),
    (models.serialize_description, DESCRIPTION, {"transformer"}),
]


@pytest.mark.parametrize(("serialize", "settings"), [case[:2] for case in SETTINGS])
def test_new_setting_changes_nothing_that_is_stored(serialize, settings):
    class Extended(type(settings)):
        new_setting: str = "auto"

    assert serialize(Extended(**dict(settings), new_setting="other")) == serialize(settings)


def test_new_encoder_field_changes_no_fingerprint():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Extended(EncoderConfig):
        new_field: int | None = None

    description = dataclasses.replace(DESCRIPTION, encoder=Extended(**vars(DESCRIPTION.encoder)))
    expected = read_manifest(RELEASE / "index-exact")["inputs"]["encoder"]
    del expected["weights"], expected["tokenizer"]
    assert models.serialize_description(description) == expected


@pytest.mark.parametrize(("serialize", "value", "omitted_fields"), SETTINGS + DATACLASSES)
def test_every_field_is_stored_or_omitted_on_purpose(serialize, value, omitted_fields, monkeypatch):
    """A forgotten field would let a directory resume with another value of it."""
    unread_fields = set(vars(value))

    def record_read(self, name):
        unread_fields.discard(name)
        return object.__getattribute__(self, name)

    # Its loop settings are a copy, which is made without reading attributes.
    types = [type(value), *([type(value.loop)] if isinstance(value, AgentSettings) else [])]
    for each_type in types:
        monkeypatch.setattr(each_type, "__getattribute__", record_read)
    serialize(value)
    assert unread_fields <= omitted_fields


@pytest.mark.parametrize(
    ("rule", "record"),
    [
        (
            FourState(quality=0.3, utility=0.2),
            {"kind": "four-state", "quality": 0.3, "utility": 0.2},
        ),
        (LittleToGain(least_gain=0.01), {"kind": "gain", "least_gain": 0.01}),
        (Cap(searches=2), {"kind": "cap", "searches": 2}),
        (None, None),
    ],
)
def test_rules_keep_the_keys_of_format_version_1(rule, record):
    assert stopping.serialize_rule(rule) == record
    assert stopping.deserialize_rule(record) == rule


def test_renamed_attribute_keeps_its_checkpoint_key(monkeypatch):
    monkeypatch.setitem(checkpoint_keys._STORED_KEYS, "word_embeddings", "words")

    def make_state(name):
        weights = {"encoder": {name: np.arange(3.0)}, "dense": {0: {"bias": np.ones(2)}}}
        return {"weights": weights, "optimizer": jax.device_get(optax.adam(1.0).init(weights))}

    renamed, stored = make_state("word_embeddings"), make_state("words")
    np.testing.assert_equal(checkpoint_keys.serialize_state(renamed), stored)
    np.testing.assert_equal(checkpoint_keys.deserialize_state(stored, renamed), renamed)


def test_attribute_without_a_checkpoint_key_is_rejected():
    with pytest.raises(KeyError, match="word_embeddings"):
        checkpoint_keys.serialize_state({"weights": {"word_embeddings": np.ones(2)}})
