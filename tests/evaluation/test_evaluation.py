import numpy as np
import pytest
import scipy.stats
import sklearn.metrics

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.data.trajectories import Usage
from criticr_jax.evaluation import answers, intervals, ranking, tables
from tests import tiny
from tests.records import search, trajectory, write


@pytest.mark.parametrize(
    ("answer", "golds", "em", "contains", "f1", "strict_f1"),
    [
        ("The  U.S.A.", ["America", "usa"], True, True, 1, 1),
        ("born in Paris", ["Paris", "Rome"], False, True, 0.5, 0.5),
        ("Parisian", ["Paris"], False, False, 0, 0),
        ("x x y", ["x z"], False, False, 0.4, 0.4),
        ("yes it is", ["yes"], False, True, 0.5, 0),
        ("well-known", ["well known"], False, False, 0, 0),
        ("the", ["A"], True, True, 1, 1),
        ("x", ["A"], False, False, 0, 0),
        (None, ["A"], False, False, 0, 0),
    ],
)
def test_answer_measures_equal_values_worked_out_beforehand(
    answer, golds, em, contains, f1, strict_f1
):
    assert (answers.exact_match(answer, golds), answers.contains_answer(answer, golds)) == (
        em,
        contains,
    )
    assert answers.f1(answer, golds) == pytest.approx(f1)
    assert answers.f1(answer, golds, strict_yes_no=True) == pytest.approx(strict_f1)


def test_ndcg_equals_scikit_learn():
    random = np.random.default_rng(0)
    for k in (1, 3, 10):
        for _ in range(20):
            scores, gold = (
                random.random(12),
                random.choice(12, random.integers(1, 5), replace=False),
            )
            expected = sklearn.metrics.ndcg_score([np.isin(np.arange(12), gold)], [scores], k=k)
            assert ranking.ndcg(
                np.argsort(-scores).tolist(), dict.fromkeys(gold.tolist(), 1), k
            ) == pytest.approx(expected)


def test_paired_intervals_equal_scipys_bootstrap_of_the_mean_over_data_sets():
    random = np.random.default_rng(0)
    gains = {"small": random.normal(0.1, 0.1, 40).round(1), "large": random.normal(0, 0.2, 400)}
    base = {(name, str(n)): random.random() for name in gains for n in range(len(gains[name]))}
    better = {(name, n): value + gains[name][int(n)] for (name, n), value in reversed(base.items())}
    expected = scipy.stats.bootstrap(
        list(gains.values()),
        lambda a, b: (a.mean() + b.mean()) / 2,
        method="percentile",
        rng=random,
    ).confidence_interval
    actual = intervals.estimate(intervals.paired_differences(better, base))
    assert actual["mean"] == pytest.approx((gains["small"].mean() + gains["large"].mean()) / 2)
    assert (actual["low"], actual["high"]) == pytest.approx(tuple(expected), abs=0.002)


def test_failed_questions_score_zero_and_data_sets_weigh_the_same(tmp_path):
    usage = {"judge": Usage(calls=2, completion_tokens=5)}
    runs = [
        trajectory(
            "1",
            dataset="a",
            usage=usage,
            gold_passage_ids=["x", "y"],
            searches=[search(("y", "no"), ("x", "yes"))],
        ),
        trajectory("1", None, dataset="b", usage=usage),
        trajectory("2", "in Paris", dataset="b"),
    ]
    path = write(tmp_path / "t.jsonl", runs)
    baseline = write(
        tmp_path / "b.jsonl", [run.model_copy(update={"answer": "no"}) for run in runs]
    )
    result = criticr_jax.eval(trajectories=path, baseline=baseline)
    assert (result["em"], result["f1"], result["gold_recall"]) == pytest.approx((0.5, 2 / 3, 0.5))
    assert result["gain"]["em"] == {"mean": 0.5, "low": None, "high": None}
    assert result["end_reasons"] == {"answer": 2, "error": 1}
    assert result["cost"]["judge"] == {
        "calls": 4,
        "retries": 0,
        "prompt_tokens": 0,
        "completion_tokens": 10,
    }
    with pytest.raises(CriticrError, match=r"different questions \(2\)"):
        criticr_jax.eval(trajectories=path, baseline=write(baseline, runs[:2]))


def test_an_index_is_scored_where_gold_passages_are_known(index, tmp_path):
    (hits,) = criticr_jax.search(index=index, query="w1 w2", k=9, precision="float32")
    known = {"question": "w1 w2", "metadata": {"gold_passage_ids": [hits[1]["id"], hits[8]["id"]]}}
    questions = tiny.write_lines(tmp_path / "q.jsonl", [known, {"question": "w3"}])
    result = criticr_jax.eval(index=index, questions=questions, baseline=index, precision="float32")
    assert result["recall"] == {"1": 0, "5": 0.5, "10": 1}
    assert result["mrr"] == {"1": 0, "5": 0.5, "10": 0.5}
    assert result["ndcg"]["5"] == pytest.approx(0.38685, abs=1e-5)
    assert (result["questions_without_gold"], result["gain"]["recall@5"]["mean"]) == (1, 0)


def test_a_clear_loss_and_unanswered_questions_are_pointed_out(tmp_path):
    right = write(tmp_path / "right.jsonl", [trajectory(str(n)) for n in range(12)])
    failed = write(tmp_path / "failed.jsonl", [trajectory(str(n), None) for n in range(12)])
    assert tables.caveats({"new": criticr_jax.eval(trajectories=right, baseline=failed)}) == []
    assert tables.caveats({"new": criticr_jax.eval(trajectories=failed, baseline=right)}) == [
        "new: 12 of 12 got no answer, and score 0.",
        "new is worse than the baseline, beyond chance, in: EM, F1.",
    ]
