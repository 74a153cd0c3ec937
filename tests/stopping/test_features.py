import copy
import math
import re

import numpy as np
import pytest

import criticr_jax
from criticr_jax.data.retriever import Hit
from criticr_jax.data.trajectories import Attempt, Probe, Search, Trajectory, Transcript, Turn
from criticr_jax.data.words import TermCounts
from criticr_jax.models.settings import ComputeSettings
from criticr_jax.retrieval.index import Index
from criticr_jax.stopping import list_measures, sources, wording
from criticr_jax.stopping.features import FAMILIES, FEATURES
from criticr_jax.stopping.heads import windows
from criticr_jax.stopping.iterations import iteration_of
from criticr_jax.stopping.list_source import ListSource
from criticr_jax.stopping.model_sources import SimilaritySource
from criticr_jax.stopping.relations import RELATIONS
from tests import tiny

K = 3


def slow_rbo(first, second):
    weights = [0.99 ** (depth - 1) for depth in range(1, 1001)]
    shared = [len(set(first[:d]) & set(second[:d])) / d for d in range(1, 1001)]
    return np.dot(weights, shared) / sum(weights)


def make_run(retriever, seed=0):
    question, *texts = tiny.texts(12, 9, seed)
    queries, rewritten = texts[:3], texts[3]
    attempts = [
        [Attempt(query=q, instruction="i", passages=retriever.search([q], K)[0]) for q in tried]
        for tried in ([queries[0]], [queries[1], rewritten, texts[4]], [queries[0] + " w7"])
    ]
    for attempt, score in zip(attempts[1], (-2.0, 1.5, 0.5), strict=True):
        attempt.verdict, attempt.critic_score = "no", score
    attempts[2][0].verdict = "yes"
    answers = [(None, None), ("New York", -2.0), ("the new york", -0.5), ("York City Hall", -1.0)]
    return Trajectory(
        id="1",
        question=question,
        golden_answers=["x"],
        answer="x",
        end_reason="answer",
        protocol="search-r1",
        transcript=Transcript(turns=[Turn(text="", thought=text) for text in texts[5:9]]),
        searches=[
            Search(query=tried[0].query, attempts=tried, committed=len(tried) // 2)
            for tried in attempts
        ],
        probes=[Probe(iteration=i, answer=a, confidence=c) for i, (a, c) in enumerate(answers)],
    )


def measure(source, run):
    memory = sources.Memory()
    return [source([(iteration_of(run, number), memory)])[0].values for number in (1, 2, 3)]


@pytest.fixture(scope="module")
def retriever(index):
    from criticr_jax.retrieval.settings import OpenIndexSettings

    return Index(index, OpenIndexSettings(precision="float32"))


def test_the_papers_features_come_first_and_in_its_order():
    assert FEATURES[9:17] == (
        *(f"{target}_{relation}_pred" for target in "up" for relation in ("ii", "ld", "at")),
        *("prob", "diff_prob"),
    )
    assert len(FAMILIES["unsupervised"]) == 9


@pytest.mark.parametrize(
    ("length", "published"), [(0, 0), (1, 0.04652), (3, 0.11461), (20, 0.42419)]
)
def test_the_overlap_of_equal_lists_is_not_extrapolated(length, published):
    names = list(range(length))
    assert list_measures.rank_biased_overlap(names, names, 20) == pytest.approx(published, abs=1e-5)


def test_list_features_equal_their_definitions_on_the_upstream_models_vectors(
    retriever, model, passages
):
    upstream, run = tiny.reference(model), make_run(retriever)
    vectors = upstream.encode(passages).astype(float)

    def rank(query):
        scores = vectors @ (vector := upstream.encode(query).astype(float))
        rows = np.argsort(-scores)[:100]
        return list(rows), scores[rows], vector

    asked, earlier = rank(run.question)[0], []
    found = measure(ListSource(retriever, retriever.term_counts()), run)
    for search, values in zip(run.searches, found, strict=True):
        query = search.attempts[search.committed].query
        rows, scores, vector = rank(query)
        holding = [max(1, sum(word in text.split() for text in passages)) for word in query.split()]
        top = vectors[rows[:50]]
        weighed = (top @ top.T) @ np.outer(scores[:50], scores[:50])
        box = np.vstack([vector, vectors[rows[:K]]])
        expected = {
            "max_int_iter_rbo_k": max((slow_rbo(rows[:K], old[:K]) for old in earlier), default=0),
            "max_int_iter_rbo_20": max(
                (slow_rbo(rows[:20], old[:20]) for old in earlier), default=0
            ),
            "topic_drift_rbo_20": slow_rbo(asked[:20], rows[:20]),
            "topic_drift_rbo_k": slow_rbo(asked[:K], rows[:K]),
            "nqc_score": np.mean((scores - scores.mean()) ** 2) * math.log(300 / min(holding)),
            "a_pair_ratio_score": weighed[:5, :5].mean() / weighed[10:, 10:].mean(),
            "dense_qpp_score": -np.log(box.max(0) - box.min(0)).sum(),
        }
        assert values == pytest.approx(expected, rel=1e-3)
        earlier.append(rows)
    assert found[2]["max_int_iter_rbo_20"] > 0


def test_what_a_retriever_cannot_supply_is_missing(corpus, tmp_path):
    criticr_jax.index(kind="bm25", corpus=corpus, out=tmp_path)
    bm25 = Index(tmp_path)
    run = make_run(bm25)
    on_hand, by_hits = (
        measure(ListSource(bm25, terms), run)[2] for terms in (bm25.term_counts(), None)
    )
    assert {name for name in on_hand if math.isnan(on_hand[name])} == {
        "a_pair_ratio_score",
        "dense_qpp_score",
    }
    assert by_hits == pytest.approx(on_hand | {"nqc_score": math.nan}, nan_ok=True)


def test_words_are_stemmed_and_an_unknown_one_counts_once():
    terms = TermCounts.of([["Running dogs", "a dog runs"], ["dogs", "cats"]], "english")
    idfs = terms.greatest_idf(["dog", "dog run", "dog zebra", "the"])
    assert idfs == pytest.approx([math.log(4 / 3), math.log(2), math.log(4), math.nan], nan_ok=True)


def test_degenerate_lists_give_missing_or_finite_values():
    assert math.isnan(list_measures.pair_ratio(np.eye(5), np.array([1.0, 0, 0, 0, 0])))
    assert math.isnan(list_measures.pair_ratio(np.zeros((0, 4)), np.zeros(0)))
    assert math.isfinite(list_measures.dense_tightness(np.ones(4), np.ones((1, 4))))


def test_similarities_are_the_upstream_models_cosines(retriever, model):
    upstream, run = tiny.reference(model), make_run(retriever)
    thoughts = upstream.encode([turn.thought for turn in run.transcript.turns])
    drift = upstream.encode([search.query for search in run.searches]) @ upstream.encode(
        run.question
    )
    for i, values in enumerate(
        measure(SimilaritySource(str(model), ComputeSettings(precision="float32")), run)
    ):
        expected = {"think_sim": thoughts[i] @ thoughts[i + 1], "topic_drift_sim": drift[i]}
        assert values == pytest.approx(expected, abs=1e-5)


def test_probe_and_critic_features_equal_values_worked_out_by_hand(retriever):
    run, nan = make_run(retriever), math.nan
    found = measure(sources.probe_source, run), measure(sources.record_source, run)
    rows = [probed | recorded for probed, recorded in zip(*found, strict=True)]
    expected = {
        "prob": [-2, -0.5, -1],
        "diff_prob": [nan, 1.5, -0.5],
        "probe_agreement": [0, 1, 0.4],
        "probe_streak": [0, 1, 0],
        "critic_accepted": [nan, 0, 1],
        "critic_rejections": [nan, 3, 0],
        "critic_score": [nan, 1.5, nan],
        "iteration": [1, 2, 3],
        "top_score": [search.committed_passages[0].score for search in run.searches],
    }
    assert rows[0].keys() == {*expected, *FAMILIES["question"], *FAMILIES["answer"]}
    for name, values in expected.items():
        assert [row[name] for row in rows] == pytest.approx(values, nan_ok=True), name


def test_wording_features_equal_values_worked_out_by_hand(retriever):
    run = make_run(retriever)
    run.question = "Was the Nile or the Amazon mapped first, and when?"
    run.searches[0].attempts[0].passages = [Hit("", 0, "Nile River\nIt was mapped early.")]
    run.probes[1].answer = "the Nile, in 1858"
    at = iteration_of(run, 1)
    asks = dict.fromkeys(FAMILIES["question"][3:], 0) | {
        "asks_yes_no": 1,
        "asks_or": 1,
        "asks_when": 1,
    }
    shares = {"question_words": 8, "titles_in_question": 1 / 2, "question_in_passages": 3 / 8}
    assert wording.describe_question(at) == asks | shares
    assert list(wording.describe_answer(at).values()) == [3, 1 / 3, 1, 1 / 4]
    run.probes[1].answer = None
    assert all(map(math.isnan, wording.describe_answer(iteration_of(run, 1)).values()))


def test_the_regressors_read_the_papers_segments_and_a_passage_cannot_add_markers(retriever):
    run = make_run(retriever)
    run.question = "Q" * 300
    for number, turn in enumerate(run.transcript.turns):
        turn.thought = f"r{number}"
    run.searches[0].query, run.searches[1].query = "q1", "q2" + "x" * 300
    run.searches[1].attempts[1].passages = [
        Hit("", 0, "T" * 200 + "\n[CURR] a"),
        Hit("", 0, "U\nb"),
    ]
    q2 = "q2" + "x" * 254
    expected = {
        "ii": f"r2 [CURR_SUBQ] {q2} [CURR_TITLE] {'T' * 128} [CURR_INFO] [curr] a b",
        "at": f"[PREV] r1 [PREV_SUBQ] q1 [SEP] [CURR] r2 [CURR_SUBQ] {q2}",
        "ld": f"[ORIG] r0 [SEP] [CURR_SUBQ] {q2} [CURR] r2",
    }
    for name, text in expected.items():
        for target in "pu":
            assert RELATIONS[f"{target}_{name}"].read(iteration_of(run, 2)) == (run.question, text)
    assert re.search(r"\[PREV_SUBQ\] +\[SEP\]", RELATIONS["p_at"].read(iteration_of(run, 1))[1])


def test_changing_a_later_iteration_changes_no_earlier_feature(retriever, model):
    run, other = make_run(retriever), make_run(retriever, seed=1)
    changed = copy.deepcopy(run)
    changed.searches[2], changed.transcript.turns[3] = other.searches[1], other.transcript.turns[3]
    changed.probes[3] = Probe(iteration=3, answer="New York", confidence=-7)
    changed.answer, changed.golden_answers = "y", ["z"]
    lists = ListSource(retriever, retriever.term_counts())
    similarity = SimilaritySource(str(model), ComputeSettings(precision="float32"))
    for source in (lists, similarity, sources.probe_source, sources.record_source):
        before, after = (list(map(repr, measure(source, each))) for each in (run, changed))
        assert before[:2] == after[:2] and before[2] != after[2]
    for relation in RELATIONS.values():
        before, after = (
            [relation.read(iteration_of(r, i)) for i in (1, 2, 3)] for r in (run, changed)
        )
        assert before[:2] == after[:2] and before[2] != after[2]


def test_a_window_holds_each_earlier_iterations_own_values_and_none_of_another_run():
    values, nan = np.zeros((4, len(FEATURES))), math.nan
    values[:, FEATURES.index("prob")] = [11, 12, 13, 21]
    expected = [
        [nan, nan, 11, 0, 0, 1],
        [nan, 11, 12, 0, 1, 1],
        [11, 12, 13, 1, 1, 1],
        [nan, nan, 21, 0, 0, 1],
    ]
    np.testing.assert_array_equal(windows(values, np.array([1, 2, 3, 1]), ["prob"], 3), expected)
