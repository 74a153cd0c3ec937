import json
import shutil

import numpy as np
import pytest

from criticr_jax import CriticrError
from criticr_jax.data.retriever import DEFAULT_INSTRUCTION
from criticr_jax.models.saving import save_embedder
from tests import tiny
from tests.models.oracle import load

BRACES = r"w7 {instruction} {0} \1"


@pytest.mark.parametrize(
    ("given", "own", "instructed"),
    [
        (None, tiny.STELLA_PROMPT, f"Instruct: {BRACES}\nQuery: "),
        ("Instruct: a\nb\nQuery:", "Instruct: a\nb\nQuery:", f"Instruct: {BRACES}\nQuery:"),
        ("{x} {instruction}: ", f"{{x}} {DEFAULT_INSTRUCTION}: ", f"{{x}} {BRACES}: "),
        ("query: ", "query: ", "query: "),
        ("", "", ""),
    ],
    ids=range(5),
)
def test_an_instruction_takes_the_tasks_place_before_and_after_saving(
    stella, tmp_path, given, own, instructed
):
    embedder = load(stella, query_prompt=given)
    assert [embedder.query_prompt(text) for text in (None, "", BRACES)] == [own, own, instructed]
    for instruction, prompt in ((None, own), (BRACES, instructed)):
        save_embedder(embedder, tmp_path, instruction)
        stored = (tmp_path / "config_sentence_transformers.json").read_text()
        assert json.loads(stored)["prompts"]["query"] == prompt
        assert instruction or "{instruction}" not in stored
        saved = load(tmp_path)
        assert saved.query_prompt(None) == prompt
        assert saved.query_prompt("w8") == embedder.query_prompt("w8")


def test_a_prompt_edited_after_saving_wins_over_the_saved_frame(stella, tmp_path):
    save_embedder(load(stella), tmp_path)
    tiny.edit_json(tmp_path / "config_sentence_transformers.json", prompts={"query": "query: "})
    assert load(tmp_path).query_prompt("w1") == "query: "


@pytest.mark.parametrize(("name", "ending"), [("stella", "Query: "), ("qwen3", "Query:")])
def test_each_text_leaves_its_own_prompt_out_of_pooling(request, tmp_path, name, ending):
    folder = shutil.copytree(request.getfixturevalue(name), tmp_path / "copy")
    pooling = {"word_embedding_dimension": 32, "pooling_mode": "mean", "include_prompt": False}
    tiny.write_json(folder / "1_Pooling/config.json", pooling)
    embedder, reference = load(folder), tiny.reference(folder)
    texts, instructions = ["w1 w2", "{instruction}", "w3", "w4"], ["w5", "w6 " * 9, "", BRACES]
    expected = [
        reference.encode(
            text, prompt=f"Instruct: {task or 'w1 w2 w3'}\n{ending}", normalize_embeddings=True
        )
        for text, task in zip(texts, instructions, strict=True)
    ]
    np.testing.assert_allclose(embedder.embed(texts, "query", instructions), expected, atol=1e-5)
    np.testing.assert_array_equal(
        embedder.tokenize(texts, "passage", instructions).ids,
        embedder.tokenize(texts, "passage").ids,
    )


@pytest.mark.parametrize("instructions", [["w1"], "ab"])
def test_instructions_must_be_one_for_each_text(stella, instructions):
    with pytest.raises(CriticrError, match="list of 2 instructions"):
        load(stella).tokenize(["w1", "w2"], "query", instructions)
