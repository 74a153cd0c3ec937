import random

import ir_measures
import pytest

import criticr_jax
from criticr_jax import CriticrError
from tests import records, tiny

HEADER = "query-id\tcorpus-id\tscore\n"


@pytest.fixture(scope="module")
def beir(tmp_path_factory):
    """With few words, so that BM25 ties often. The first query is also a passage."""
    folder, rng = tmp_path_factory.mktemp("beir"), random.Random(0)

    def rows(prefix, count):
        return [
            {"_id": f"{prefix}{n}", "text": " ".join(rng.sample(tiny.WORDS[:9], 2))}
            for n in range(count)
        ]

    queries = [*rows("q", 30), {"_id": "nothing", "text": "unheard"}]
    tiny.write_lines(folder / "queries.jsonl", [*queries, {"_id": "unjudged", "text": "w1"}])
    tiny.write_lines(folder / "corpus.jsonl", [queries[0], *rows("d", 80)])
    grades = [
        f"{query['_id']}\td{n}\t{0 if query['_id'] == 'q1' else rng.choice([0, 1, 1, 2, 3])}\n"
        for query in queries
        for n in rng.sample(range(80), 15)
    ]
    (folder / "qrels").mkdir()
    (folder / "qrels/test.tsv").write_text(HEADER + "".join(grades))
    criticr_jax.index(kind="bm25", corpus=folder / "corpus.jsonl", out=folder / "index")
    return folder


def test_figures_equal_a_standard_scorers_on_the_run_file(beir, tmp_path):
    run_file = tmp_path / "run.trec"
    ours = criticr_jax.eval(index=beir / "index", beir=beir, depths=[1, 10, 30], run_file=run_file)
    rows = [line.split() for line in (beir / "qrels/test.tsv").read_text().splitlines()[1:]]
    qrels = [ir_measures.Qrel(query, passage, int(grade)) for query, passage, grade in rows]
    run = list(ir_measures.read_trec_run(str(run_file)))
    measures = {"recall": ir_measures.R, "mrr": ir_measures.RR, "ndcg": ir_measures.nDCG}
    for name, measure in measures.items():
        for k, value in ours[name].items():
            theirs = (measure @ int(k)).calc_aggregate(qrels, run)
            assert value == pytest.approx(theirs) and value > 0
    assert ours["questions"] == 31 and not any(line.doc_id == line.query_id for line in run)
    with pytest.raises(CriticrError, match="exists"):
        criticr_jax.eval(index=beir / "index", beir=beir, run_file=run_file)


def test_judgements_saved_on_windows_or_with_semicolons_read_alike(beir):
    lines = (beir / "qrels/test.tsv").read_text().splitlines()
    (beir / "qrels/saved.tsv").write_bytes("\r\n".join([*lines, "\t\t", ""]).encode("utf-8-sig"))
    (beir / "qrels/excel.tsv").write_text("\n".join(lines).replace("\t", ";"))
    clean, *others = (
        criticr_jax.eval(index=beir / "index", beir=f"{beir}:{split}")
        for split in ("test", "saved", "excel")
    )
    assert others == [clean, clean]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("q1,d1,1", "line 2: it is no judgement"),
        ("q1\td1\thigh", "line 2: the score is 'high'"),
        ("q1\td1\t1\nq1\td1\t2", "line 3: 'd1' has two scores"),
        ("q99\td1\t1", "lacks: q99"),
        ("", "holds no judgements"),
    ],
)
def test_bad_judgements_are_named(beir, text, message):
    (beir / "qrels/bad.tsv").write_text(HEADER + text)
    with pytest.raises(CriticrError, match=message):
        criticr_jax.eval(index=beir / "index", beir=f"{beir}:bad")


def test_sub_queries_count_when_any_of_them_finds_the_answer(tmp_path):
    texts = ["seine seine seine", "The seine runs through Paris.", "rhine comparison", "yes"]
    corpus = tiny.write_lines(
        tmp_path / "c.jsonl", [{"id": n, "text": t} for n, t in enumerate(texts)]
    )
    criticr_jax.index(kind="bm25", corpus=corpus, out=tmp_path / "index")

    def run(id_, *queries, **fields):
        searches = [records.search(("a", None)).model_copy(update={"query": q}) for q in queries]
        return records.trajectory(id_, searches=searches, **fields)

    runs = [
        run("second rank", "rhine", "seine"),
        run("first rank", "runs"),
        run("part of a word", "rhine"),
        run("closed", "yes", golden_answers=["Yes"]),
        run("no search"),
    ]
    saved = records.write(tmp_path / "t.jsonl", runs)
    result = criticr_jax.eval(index=tmp_path / "index", trajectories=saved, depths=[1, 2])
    assert result["answer_recall"] == pytest.approx({"1": 1 / 3, "2": 2 / 3})
    assert (result["searches"], result["runs_left_out"]) == (4, 2)
