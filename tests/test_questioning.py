import json

import pytest

import criticr_jax
from criticr_jax import CriticrError
from tests import tiny
from tests.data.reading import read_questions
from tests.mock_llm import MockServer

REPLIES = {
    "Ash is grey.": "<question>What colour is ash?</question><answer>Grey</answer>",
    "Ash, again, is grey.": '{"question": "What colour is ash", "answer": "grey"}',
    "Elm is green.": "<question>What colour is elm?</question><answer>gree</answer>",
    "Fir, yes.": "<question>Is it fir?</question><answer>yes</answer>",
    "Oak is old.": "<question>How old is old oak?</question><answer>old</answer>",
    "Yew is dark.": "<question>What is dark in the passage?</question><answer>yew</answer>",
    "<question>Q?</question><answer>box</answer> box": None,
    "Teak floats.": "<question>What floats?</question><answer>teak</answer>",
}


@pytest.fixture
def server():
    def write(body, choice):
        shown = body["messages"][0]["content"].partition("Passage:\n")[2].partition("\n")[0]
        # It copies a passage that it does not know.
        return choice | {"message": {"content": REPLIES.get(shown) or shown or "Hello."}}

    with MockServer("m", context=None) as running:
        running.rewrite = write
        yield running


@pytest.fixture
def settings(server, tmp_path):
    rows = [{"id": f"p{number}", "text": text} for number, text in enumerate(REPLIES)]
    corpus = tiny.write_lines(tmp_path / "c.jsonl", rows)
    return {
        "corpus": corpus,
        "reasoner": "m",
        "reasoner_url": server.url,
        "out": tmp_path / "q.jsonl",
    }


def test_only_usable_questions_are_kept_and_they_are_labelled(settings, tmp_path):
    result = criticr_jax.questions(**settings)
    reasons = "repeated answer_not_in_passage yes_or_no answer_in_question needs_the_passage"
    assert result["dropped"] == dict.fromkeys([*reasons.split(), "malformed_reply"], 1)
    kept = {q.golden_answers[0].lower(): q for q in read_questions([settings["out"]])}
    assert kept.keys() == {"grey", "teak"} and kept["teak"].gold_passage_ids == ("p7",)
    for line in settings["out"].read_text().splitlines():
        labels = json.loads(line)["metadata"]
        assert (labels["synthetic"], labels["dataset"], labels["model"]) == (True, "synthetic", "m")
    assert {path.name for path in tmp_path.iterdir()} == {"c.jsonl", "q.jsonl"}
    with pytest.raises(CriticrError, match="already exists"):
        criticr_jax.questions(**settings)


def test_a_repeat_makes_only_the_calls_that_failed(settings, server):
    server.fault = lambda _, prompt: (500, {}) if "Teak" in prompt else None
    first = criticr_jax.questions(**settings, retries=0)
    assert (first["synthetic_questions"], first["dropped"]["failed_call"]) == (1, 1)
    server.fault, server.requests = lambda *_: None, []
    assert criticr_jax.questions(**settings)["synthetic_questions"] == 2
    assert len(server.requests) == 1


def test_keeping_nothing_says_why_and_leaves_nothing(settings, server, tmp_path):
    server.rewrite = lambda _, choice: choice
    with pytest.raises(CriticrError, match=r"None of 3 passages.*3 malformed reply"):
        criticr_jax.questions(**settings, count=3)
    assert [path.name for path in tmp_path.iterdir()] == ["c.jsonl"]
