import numpy as np
import pytest
import torch
import transformers

from criticr_jax import CriticrError
from criticr_jax.agent.builtin import CROSS_ENCODER, READER
from criticr_jax.models.pair_models import CrossEncoder, Reader
from criticr_jax.models.settings import ComputeSettings
from tests import tiny

PAIRS = [
    *zip(tiny.texts(12, 6, seed=1), tiny.texts(12, 60, seed=2), strict=True),
    ("Who wrote Emma?", "Emma\nEmma is a novel that Jane Austen wrote in 1815."),
]


@pytest.mark.parametrize("name", [None, pytest.param(CROSS_ENCODER, marks=pytest.mark.hub)])
def test_cross_encoder_scores_equal_transformers(tmp_path, name):
    name = name or str(
        tiny.write_transformer(tmp_path, "BertForSequenceClassification", num_labels=1)
    )
    network = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        expected = [
            network(**tokenizer(*pair, return_tensors="pt")).logits.item() for pair in PAIRS
        ]
    scores, tokens = zip(
        *CrossEncoder(name, ComputeSettings(precision="float32")).score(PAIRS), strict=True
    )
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    assert list(tokens) == [len(tokenizer(*pair).input_ids) for pair in PAIRS]


@pytest.mark.parametrize("name", [None, pytest.param(READER, marks=pytest.mark.hub)])
def test_the_reader_finds_the_span_that_trying_every_span_finds(tmp_path, name):
    name = name or str(tiny.write_transformer(tmp_path, "DistilBertForQuestionAnswering"))
    network = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    *spans, nothing = Reader(name, ComputeSettings(precision="float32")).read([*PAIRS, ("w1", "")])
    assert nothing[:2] == ("", -np.inf)
    for (question, passage), span in zip(PAIRS, spans, strict=True):
        encoded = tokenizer(question, passage, return_tensors="pt")
        with torch.no_grad():
            output = network(encoded.input_ids)
        starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
        inside = [place for place, text in enumerate(encoded.sequence_ids()) if text == 1]
        score, first, last = max(
            (starts[a] + ends[b], a, b) for a in inside for b in inside if 0 <= b - a < 12
        )
        assert (
            span.text
            == passage[encoded.token_to_chars(first).start : encoded.token_to_chars(last).end]
        )
        assert span.score == pytest.approx(score, abs=1e-3)


def test_a_roberta_reader_is_refused_since_its_pairs_are_joined_otherwise(tmp_path):
    with pytest.raises(CriticrError, match="roberta model, which can only be an embedder"):
        Reader(
            str(tiny.write_transformer(tmp_path, "RobertaForQuestionAnswering")), ComputeSettings()
        )
