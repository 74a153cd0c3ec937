import bz2
import gzip
import io
import json
import re
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from criticr_jax import CriticrError
from criticr_jax.data.pairs import read_pairs
from criticr_jax.data.passages import Passage
from criticr_jax.data.questions import write_questions
from criticr_jax.data.unpacking import MAX_LINE_BYTES
from tests.data.reading import read_corpus, read_questions
from tests.tiny import write_lines

CLEAN = '{"id": "1", "contents": "Zoë\\nfirst"}\n{"id": "2", "contents": "a\u2028b"}\n'.encode()
PASSAGES = [Passage("1", "Zoë\nfirst"), Passage("2", "a\u2028b")]


def tar_of(data):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        member = tarfile.TarInfo("data/wiki_dump.jsonl")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("c.jsonl", CLEAN),
        ("c.jsonl", b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n\r\n")),
        ("c [1]*.jsonl", CLEAN.rstrip()),
        ("c.jsonl.gz", gzip.compress(CLEAN)),
        ("c.jsonl.bz2", bz2.compress(CLEAN)),
        ("wiki-18.jsonl.gz", tar_of(CLEAN)),
    ],
    ids=["clean", "windows", "odd name", "gzip", "bzip2", "tar named gz"],
)
def test_a_corpus_reads_the_same_however_it_was_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert list(read_corpus(tmp_path / name)) == PASSAGES


@pytest.mark.parametrize("id_key", ["id", "docid", "_id"])
def test_title_and_text_become_contents(tmp_path, id_key):
    rows = [{id_key: 7, "title": "T", "text": "x"}, {id_key: 0, "title": "", "text": "y"}]
    path = write_lines(tmp_path / "c.jsonl", rows)
    assert list(read_corpus(path)) == [Passage("7", "T\nx"), Passage("0", "y")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN + b'\n{"id": "3", "cont\n', r"line 4: not valid JSON.*--skip-bad-lines"),
        (CLEAN + b'{"key": 1, "words": 2}', r"line 3: unknown schema.*key, words.*accepted: id"),
        (CLEAN + b'{"id": 1, "contents": ""}', r"line 3: duplicate id '1', first used on line 1"),
        (CLEAN + b'{"id": null, "contents": ""}', r"line 3: id is missing"),
        (CLEAN + b'{"id": 3, "contents": "\xe9"}', r"line 3: the text is not UTF-8"),
        (CLEAN + b'{"id": 3, "contents": "\\ud800"}', r"line 3: not valid JSON"),
        (b"[1, 2]", r"line 1: found a JSON list"),
        (b"[" * 100_000, r"line 1: not valid JSON \(recursion limit"),
        (b"x" * (MAX_LINE_BYTES + 1), r"line 1: longer than the limit of 16 MiB"),
        (b"\n \n", r"is empty"),
    ],
    ids=range(10),
)
def test_a_bad_corpus_is_refused_by_file_line_and_cause(tmp_path, data, message):
    (path := tmp_path / "c.jsonl").write_bytes(data)
    with pytest.raises(CriticrError, match=re.escape(str(path)) + ".*" + message):
        list(read_corpus(path))


def test_missing_and_cut_off_files_are_named(tmp_path):
    path = tmp_path / "c.jsonl.gz"
    with pytest.raises(CriticrError, match=r"c\.jsonl\.gz does not exist"):
        list(read_corpus(path))
    path.write_bytes(gzip.compress(CLEAN)[:-12])
    with pytest.raises(CriticrError, match=r"c\.jsonl\.gz cannot be read to its end"):
        list(read_corpus(path))


def test_bad_lines_are_skipped_on_request_and_counted(tmp_path, caplog):
    (path := tmp_path / "c.jsonl").write_bytes(b"oops\n" + CLEAN + b"{}\n")
    assert list(read_corpus(path, skip_bad_lines=True)) == PASSAGES
    assert "skipped 2 bad lines (1, 4)" in caplog.text


def test_questions_take_numbers_single_answers_and_missing_ids(tmp_path):
    rows = [
        {"id": 5, "question": "a", "answer": 1999, "metadata": {"gold_passage_ids": [3]}},
        {"question": "b", "golden_answers": ["x", "y"]},
    ]
    first, second = read_questions([write_lines(tmp_path / "set.jsonl", rows)])
    assert (first.key, first.golden_answers, first.gold_passage_ids) == (
        ("set", "5"),
        ("1999",),
        ("3",),
    )
    assert (second.id, second.golden_answers) == ("2", ("x", "y"))


def test_data_sets_may_share_ids_but_one_data_set_may_not(tmp_path):
    paths = []
    for name in ("nq", "popqa"):
        (tmp_path / name).mkdir()
        row = {"id": "test_0", "question": name, "answer": "a"}
        paths.append(write_lines(tmp_path / name / "test.jsonl", [row]))
    questions = read_questions(paths)
    assert [question.key for question in questions] == [("nq", "test_0"), ("popqa", "test_0")]
    write_questions(tmp_path / "joined.jsonl", questions)
    assert read_questions([tmp_path / "joined.jsonl"]) == questions
    with pytest.raises(CriticrError, match="line 1: duplicate id 'test_0'"):
        read_questions([paths[0], paths[0]])


def test_a_question_without_an_answer_is_refused_where_answers_are_needed(tmp_path):
    path = write_lines(tmp_path / "q.jsonl", [{"question": "a", "golden_answers": []}])
    with pytest.raises(CriticrError, match="line 1: golden_answers is empty"):
        read_questions([path])
    assert read_questions([path], need_answers=False)[0].question == "a"


def test_both_pair_layouts_are_read(tmp_path):
    rows = [
        {"query": "q", "pos": ["a", "b"], "neg": ["c"]},
        {"query": "r", "pos": "d"},
        {
            "query": "s",
            "positive_passages": [{"docid": 1, "title": "T", "text": "e"}],
            "negative_passages": [{"docid": 2, "text": "f"}],
        },
    ]
    pairs = read_pairs(write_lines(tmp_path / "p.jsonl", rows))
    assert [(pair.query, pair.positive, pair.negatives) for _, pair in pairs] == [
        ("q", Passage("", "a"), (Passage("", "c"),)),
        ("q", Passage("", "b"), (Passage("", "c"),)),
        ("r", Passage("", "d"), ()),
        ("s", Passage("1", "T\ne"), (Passage("2", "f"),)),
    ]


_KEYS = st.sampled_from(
    ["id", "contents", "text", "title", "question", "answer", "metadata", "query", "pos", "neg"]
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.dictionaries(_KEYS, _VALUES))
def test_any_row_is_read_or_refused_with_its_line(tmp_path_factory, row):
    (path := tmp_path_factory.getbasetemp() / "any.jsonl").write_text(json.dumps(row))
    for read in (lambda p: list(read_corpus(p)), lambda p: read_questions([p]), read_pairs):
        try:
            assert read(path)
        except CriticrError as error:
            assert "line 1: " in str(error)
