"""Benchmarks' layouts, filled with invented records; folders of documents; data sets by name."""

import json
import os
import re
from pathlib import Path

import pytest

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.data.corpus import fingerprint_corpus
from criticr_jax.data.pair_dataset import local_and_quiet
from criticr_jax.data.pairs import read_pairs
from criticr_jax.data.settings import CorpusFiles
from tests import processes, records, tiny
from tests.data.reading import read_corpus, read_questions

TITLES, SENTENCES = ["Ash", "Elm"], [["Ash is grey.", " It grows."], ["Elm is green."]]
PARAGRAPHS = ["Ash\nAsh is grey. It grows.", "Elm\nElm is green."]
COLUMNS = {
    "context": {"title": TITLES, "sentences": SENTENCES},
    "supporting_facts": {"title": ["Elm"], "sent_id": [0]},
}
LISTED = [
    {"idx": 0, "title": title, "paragraph_text": "".join(text), "is_supporting": title == "Elm"}
    for title, text in zip(TITLES, SENTENCES, strict=True)
]
ASKED = {"id": "x", "question": "What is green?"}
WITH_PARAGRAPHS = {
    "hotpotqa": {
        "_id": "x",
        "question": ASKED["question"],
        "answer": "elm",
        "context": list(zip(TITLES, SENTENCES, strict=True)),
        "supporting_facts": [["Elm", 0], ["Elm", 1]],
    },
    "hugging face": ASKED | {"answer": "elm"} | COLUMNS,
    "flashrag": ASKED | {"golden_answers": ["elm"], "metadata": COLUMNS},
    "musique": ASKED | {"answer": "elm", "answer_aliases": [], "paragraphs": LISTED},
    "ircot": {
        "question_id": "x",
        "question_text": ASKED["question"],
        "answers_objects": [{"number": "", "date": {"day": ""}, "spans": ["elm"]}],
        "contexts": LISTED,
    },
}
WITH_ALIASES = {
    "musique": ASKED | {"answer": "elm", "answer_aliases": ["Ulmus"]},
    "nq": ASKED | {"answer": ["elm", "Ulmus"]},
    "popqa": ASKED | {"obj": "elm", "possible_answers": '["elm", "Ulmus"]'},
    "squad": ASKED | {"answers": {"text": ["elm", "elm", "Ulmus"], "answer_start": [1, 1, 2]}},
    "triviaqa": {
        "QuestionId": "x",
        "Question": ASKED["question"],
        "Answer": {"Aliases": ["Ulmus", "elm"], "NormalizedValue": "no", "Value": "elm"},
    },
}


@pytest.mark.parametrize("layout", WITH_PARAGRAPHS)
def test_a_benchmarks_paragraphs_are_a_corpus_with_gold_ids(tmp_path, layout):
    paths = [tiny.write_lines(tmp_path / name, [WITH_PARAGRAPHS[layout]]) for name in "ab"]
    (question,), corpus = read_questions(paths[:1]), read_corpus(paths)
    assert (question.id, question.question, question.golden_answers) == (*ASKED.values(), ("elm",))
    assert [passage.contents for passage in corpus] == PARAGRAPHS
    assert question.gold_passage_ids == (corpus[1].id,)


@pytest.mark.parametrize("layout", WITH_ALIASES)
def test_every_wording_of_an_answer_is_kept(tmp_path, layout):
    (question,) = read_questions([tiny.write_lines(tmp_path / "q", [WITH_ALIASES[layout]])])
    assert (question.id, question.golden_answers) == ("x", ("elm", "Ulmus"))


def test_own_paragraphs_are_gold_only_in_a_corpus_of_them(tmp_path, corpus):
    path = tiny.write_lines(tmp_path / "q.json", [WITH_PARAGRAPHS["hotpotqa"]])
    criticr_jax.index(kind="bm25", corpus=path, out=tmp_path / "own")
    assert criticr_jax.eval(index=tmp_path / "own", questions=path)["recall"]["1"] == 1
    other = tiny.write_lines(tmp_path / "c.jsonl", [{"id": 1, "text": "green"}])
    criticr_jax.index(kind="bm25", corpus=other, out=tmp_path / "other")
    with pytest.raises(CriticrError, match="holds another corpus"):
        criticr_jax.eval(index=tmp_path / "other", questions=path)
    gold = list(read_questions([path])[0].gold_passage_ids)
    for found, recall in ((gold, 1), (["paragraph:0"], 0), (["1"], None)):
        run = records.trajectory(gold_passage_ids=gold, searches=[records.search((found, None))])
        saved = records.write(tmp_path / "t.jsonl", [run])
        assert criticr_jax.eval(trajectories=saved).get("gold_recall") == recall


def test_a_beir_folder_is_questions_and_a_corpus(tmp_path):
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\nq\t1\t1\nq\t2\t0\n")
    (tmp_path / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nr\t2\t1\n")
    tiny.write_lines(tmp_path / "corpus.jsonl", [{"_id": "1", "title": "T", "text": "a"}])
    queries = [{"_id": "q", "text": "?", "metadata": {"answer": "a"}}, {"_id": "r", "text": "!"}]
    tiny.write_lines(tmp_path / "queries.jsonl", queries)
    (question,) = read_questions([Path(f"{tmp_path}:train")])
    assert (question.id, question.golden_answers, question.gold_passage_ids) == (
        "q",
        ("a",),
        ("1",),
    )
    assert [passage.contents for passage in read_corpus(tmp_path)] == ["T\na"]
    with pytest.raises(CriticrError, match="line 2: the query has no answer"):
        read_questions([tmp_path])


def test_documents_are_cut_whole_into_titled_passages(tmp_path, caplog):
    paragraphs = [f"{text}." for text in tiny.texts(30)]
    (tmp_path / "sub dir").mkdir()
    guide = "---\ntitle: x\ntags:\n  - y\n---\n# The guide\n\n" + "\n\n".join(paragraphs)
    (tmp_path / "sub dir/a.md").write_bytes(guide.replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "Zoë.TXT").write_bytes("Zoë's note".encode("cp1252"))
    for name in (".git/x.txt", "run/criticr.json", "run/model/vocab.txt", "scan.pdf", "empty.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("left out" * (name != "empty.txt"))
    with pytest.raises(CriticrError, match=r"Zoë\.TXT, line 1.*--corpus-encoding"):
        read_corpus(tmp_path)
    options = {"corpus_encoding": "cp1252", "passage_characters": 300}
    note, *cut = read_corpus(tmp_path, **options)
    assert (note.id, note.contents) == ("Zoë.TXT#1", "Zoë\nZoë's note")
    assert [p.id for p in cut] == [f"sub%20dir/a.md#{n + 1}" for n in range(len(cut))]
    titles, _, texts = zip(*(passage.contents.partition("\n") for passage in cut), strict=True)
    assert set(titles) == {"The guide"} and max(map(len, texts)) <= 300
    assert "\n\n".join(texts) == "\n\n".join(paragraphs)
    criticr_jax.index(kind="bm25", corpus=tmp_path, out=tmp_path / "words", **options)
    assert caplog.text.count("being neither text nor Markdown: scan.pdf.") == 1
    before = fingerprint_corpus(files := CorpusFiles(corpus=tmp_path, **options))
    (tmp_path / "empty.txt").write_text("new")
    assert fingerprint_corpus(files) != before


def test_a_long_document_keeps_its_words_and_headings_and_loses_its_images(tmp_path):
    sections = (f"## Part {n}\n\n{' '.join(tiny.texts(30, seed=n))}\n\n" for n in range(40))
    text = "---\nOptions:\n" + "--option: a\n" * 50 + "\n" + "".join(sections)
    name = os.fsdecode(b"caf\xe9.md")
    (tmp_path / name).write_text(f"{text}![](data:image/png;base64,{'QUJD' * 10**5})")
    cut = read_corpus(tmp_path)
    texts = [passage.contents.encode().decode().partition("\n")[2] for passage in cut]
    assert " ".join(texts).split() == f"{text}![]()".split()
    assert all(len(text) > 20 for text in texts if text.startswith("## "))


@pytest.fixture
def prepared(tmp_path):
    import tensorflow_datasets as tfds

    class Riddles(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = "riddles", tfds.core.Version("1.0.0")

        def _info(self):
            text = tfds.features.Text()
            features = {"question": text, "answer": {"aliases": tfds.features.Sequence(text)}}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {split: self._generate_examples(split) for split in ("train", "test")}

        def _generate_examples(self, split):
            yield 0, {"question": f"{split} é", "answer": {"aliases": ["a", "b"]}}

    with local_and_quiet():
        local = tfds.download.DownloadConfig(try_download_gcs=False)
        builder = Riddles(data_dir=tmp_path, file_format="array_record")
        builder.download_and_prepare(download_config=local)
    return tmp_path / "riddles/1.0.0"


def test_a_tfds_data_set_is_read_by_folder_or_name_with_no_network(prepared, monkeypatch):
    (question,) = read_questions([Path(f"{prepared}:test")])
    assert (question.question, question.golden_answers) == ("test é", ("a", "b"))
    assert question.dataset == "riddles"
    with pytest.raises(CriticrError, match=r"names no split.*train, test"):
        read_questions([prepared])
    monkeypatch.setenv("TFDS_DATA_DIR", str(prepared.parents[1]))
    code = """if True:
        import pathlib, sys
        sys.addaudithook(lambda name, _: name == "socket.getaddrinfo" and sys.exit(name))
        from tests.data.reading import read_questions
        print(read_questions([pathlib.Path("tfds:riddles:train")])[0].question)"""
    assert processes.python(code) == "train é\n"


def test_a_hugging_face_data_set_is_read_by_name(tmp_path, monkeypatch):
    """The library takes a name that is a folder in the same way as one on the hub."""
    (folder := tmp_path / "people/trees").mkdir(parents=True)
    card = {
        "configs": [
            {"config_name": name, "data_files": [{"split": "validation", "path": f"{name}.jsonl"}]}
            for name in ("hard", "easy")
        ]
    }
    (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    tiny.write_lines(folder / "hard.jsonl", [WITH_PARAGRAPHS["hugging face"]])
    tiny.write_lines(folder / "easy.jsonl", [WITH_ALIASES["nq"]])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (question,) = read_questions([Path("hf:people/trees/hard:validation")])
    assert question.gold_passage_ids == (read_corpus("hf:people/trees/hard")[1].id,)
    for name, message in (("trees/hard:test", "one of: validation"), ("trees", "hard.*easy")):
        with pytest.raises(CriticrError, match=message):
            read_questions([Path(f"hf:people/{name}")])


def test_sentence_transformers_pairs_are_read(tmp_path):
    (path := tmp_path / "p.csv").write_text("anchor,positive,negative_1,negative_2\nq,a,b,c\nr,d,,")
    pairs = [(p.query, p.positive.contents, len(p.negatives)) for _, p in read_pairs(path)]
    assert pairs == [("q", "a", 2), ("r", "d", 0)]


@pytest.mark.parametrize(
    ("layout", "keys"),
    [
        ("flagembedding", "query pos neg"),
        ("tevatron", "query_id query positive_passages negative_passages"),
        ("sentence-transformers", "anchor positive negative"),
    ],
)
def test_mined_pairs_leave_in_each_trainers_layout(tmp_path, layout, keys):
    searches = [records.search(("a", "no"), ("b", "yes")), records.search(("c", "yes"))]
    searches[1].query = "q1"
    saved = records.write(tmp_path / "t.jsonl", [records.trajectory(searches=searches)])
    criticr_jax.mine(trajectories=saved, out=tmp_path / "pairs")
    options = {"pairs": tmp_path / "pairs", "layout": layout, "out": tmp_path / "p.jsonl"}
    assert criticr_jax.export(**options) == {"pairs": 2, "lines": 2, "given_a_random_negative": 1}
    lines = options["out"].read_text().splitlines()
    assert all(list(json.loads(line)) == keys.split() for line in lines)
    texts = {
        pair.query: "".join(re.findall(r"text (\w)", repr([pair.positive, pair.negatives])))
        for _, pair in read_pairs(options["out"])
    }
    assert texts == {"q0": "ba", "q1": "cb"}
    with pytest.raises(CriticrError, match="already exists"):
        criticr_jax.export(**options)
