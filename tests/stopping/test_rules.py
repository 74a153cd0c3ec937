import itertools

import numpy as np
import pytest
import scipy.stats

from criticr_jax.evaluation.intervals import jackknife
from criticr_jax.stopping import guarantee
from criticr_jax.stopping.replay import Outcome, Replay
from criticr_jax.stopping.rules import Cap, FourState, LittleToGain, decide
from criticr_jax.stopping.runs import Runs, SavedRun
from criticr_jax.stopping.scoring import correlate, score_outcome
from criticr_jax.stopping.settings import RuleSettings
from criticr_jax.stopping.thresholds import build_ladder, certify

STATES = {0: (0.3, 0.2), 1: (0.9, 0.19), 2: (0.29, 0.5), 3: (0.1, -0.1)}


def saved(quality, question="q", final_f1=None):
    """Each loop costs 10, and each probe 1."""
    searches = len(quality) - 1
    return SavedRun(
        fingerprint="",
        question=question,
        dataset="d",
        iterations=[None] * searches,
        searches=searches,
        has_answer=True,
        final_f1=quality[-1] if final_f1 is None else final_f1,
        first_answered=0,
        quality=quality,
        cost=[10.0 * number for number in range(searches + 1)],
        probe_cost=[1.0] * (searches + 1),
        natural_cost=10.0 * searches,
    )


def by_the_table(states):
    mark = None
    for number, state in enumerate(states, start=1):
        if state == 0:
            return number, number
        if state == 1 and mark is None:
            mark = number
        if state == 3 and mark is not None:
            return number, mark
    return 0, 0


def test_the_four_states_act_as_in_the_papers_table_for_every_sequence():
    sequences = list(itertools.product(STATES, repeat=5))
    quality, utility = np.moveaxis([[STATES[state] for state in run] for run in sequences], -1, 0)
    rule, predicted = FourState(quality=0.3, utility=0.2), {"quality": quality, "utility": utility}
    for length in (2, 5):
        found = decide(rule, predicted, np.broadcast_to(np.arange(5) < length, quality.shape))
        assert list(zip(*found, strict=True)) == [by_the_table(run[:length]) for run in sequences]


@pytest.mark.parametrize(("reads_probes", "probes"), [(False, [1, 0]), (True, [4, 3])])
def test_a_rollback_is_charged_where_it_was_decided_with_its_probes_and_predictions(
    reads_probes, probes
):
    runs = Runs([saved([0, 1, 0.5, 0, 0], "rolls back"), saved([0, 0, 0], "ends", final_f1=0.25)])
    quality, utility = np.moveaxis(
        [[STATES[s] for s in run] for run in ([1, 2, 3, 0], [1, 2, 0, 0])], -1, 0
    )
    replay = Replay(
        runs, {"quality": quality, "utility": utility}, np.full((2, 4), 0.01), reads_probes
    )
    outcome = replay(FourState(quality=0.3, utility=0.2))
    assert (outcome.f1.tolist(), outcome.loops.tolist()) == ([1, 0.25], [3, 2])
    np.testing.assert_allclose(outcome.cost, np.add([30.03, 20.02], probes))


def test_a_cap_cuts_only_longer_runs():
    runs = Runs([saved([0, 0.1, 0.2, 0.3], "long"), saved([0, 0.1, 0.2], "short", final_f1=0.9)])
    assert np.array(Replay(runs)(Cap(searches=2))).tolist() == [[0.2, 0.9], [2, 2], [21, 20]]


def test_a_rule_is_compared_with_a_mix_of_the_two_caps_around_its_cost():
    def outcome(f1, cost):
        return Outcome(np.array([f1]), np.array([cost]), np.array([cost]))

    caps = [outcome(0.2, 10.0), outcome(0.4, 20.0)]
    scores = score_outcome(outcome(0.45, 15.0), outcome(0.5, 40.0), caps)
    means = {name: estimate["mean"] for name, estimate in scores.items()}
    assert (means["cost_saved"], means["f1_kept"]) == pytest.approx((0.625, 0.9))
    assert means["over_cap_at_equal_cost"] == pytest.approx((0.45 - 0.3) / 0.5)


def test_correlations_are_r_and_tau_b_over_known_targets():
    cell = correlate(np.array([1.0, 2, 3, 4, 9]), np.array([0, 0, 1, 1, np.nan]), np.arange(5))
    assert (cell["r"]["mean"], cell["tau"]["mean"]) == pytest.approx((2 / 5**0.5, 4 / 24**0.5))
    assert correlate(np.ones(3), np.arange(3.0), np.arange(3)) == {"r": None, "tau": None}


def test_intervals_cover_the_truth_when_a_questions_rows_go_together():
    random, questions, covered = np.random.default_rng(0), np.repeat(np.arange(100), 4), 0
    for _ in range(400):
        values = random.normal(size=100)[questions]
        found = jackknife(lambda kept, values=values: values[kept].mean(), questions)
        covered += found["low"] < 0 < found["high"]
    assert 0.92 < covered / 400 < 0.98


@pytest.mark.parametrize("losses", [0, 3, 6, 8, 12])
def test_on_scores_of_0_or_1_the_test_is_the_exact_binomial_one(losses):
    margins = (np.arange(500) >= losses) - 0.98
    exact = scipy.stats.binomtest(500 - losses, 500, 0.98, "greater").pvalue
    assert guarantee.holds(margins, 0.98, 1 - exact - 0.015)
    assert not guarantee.holds(margins, 0.98, 1 - exact + 0.015)


def test_a_sample_with_no_loss_passes_only_once_it_is_large_enough():
    least = guarantee.fewest_questions(0.3, 0.98, 0.9)
    assert not guarantee.holds(np.full(int(0.9 * least), 0.02 * 0.3), 0.98, 0.9)
    assert guarantee.holds(np.full(int(1.1 * least), 0.02 * 0.3), 0.98, 0.9)


def test_a_bold_rule_is_tested_first_where_late_searches_spoil_answers():
    random = np.random.default_rng(0)

    def sample():
        ends = random.random(100) < 0.5
        return Replay(Runs([saved([0, 1, end, end], str(n)) for n, end in enumerate(ends * 1.0)]))

    ladder = build_ladder(Cap, sample(), 100, RuleSettings())
    assert certify(ladder, sample(), RuleSettings()) == Cap(searches=1)


def test_a_rule_whose_predictions_cost_more_than_it_saves_is_still_certified():
    runs = Runs([saved([0, n % 2, 1, 1], str(n)) for n in range(500)])
    dear = Replay(runs, prediction_cost=100.0)
    ladder = build_ladder(Cap, dear, 500, RuleSettings())
    assert certify(ladder, dear, RuleSettings()) == Cap(searches=2) and ladder.expected_saving < 0


def simulate(random, count):
    """Runs of four searches. Half end right, each from some search on, which a score hints at."""
    learned = np.where(
        random.random(count) < 0.5, random.choice(4, count, p=[0.6, 0.2, 0.1, 0.1]) + 1, 9
    )
    quality = (np.arange(5) >= learned[:, None]).astype(float)
    runs = Runs([saved(list(row), str(number)) for number, row in enumerate(quality)])
    gain = quality[:, -1:] - quality[:, 1:] + random.normal(0, 0.4, (count, 4))
    guess = quality[:, 1:] + random.normal(0, 0.3, (count, 4))
    predicted = {"gain": gain, "remaining": np.ones((count, 4)), "quality": guess, "utility": -gain}
    return Replay(runs, predicted)


@pytest.mark.parametrize(
    ("kind", "confidence"), [(LittleToGain, 0.7), (LittleToGain, 0.9), (FourState, 0.9)]
)
def test_the_quality_target_holds_as_often_as_stated(kind, confidence):
    random, settings = np.random.default_rng(0), RuleSettings(confidence=confidence)
    world, trials = simulate(random, 100_000), 200
    natural, ladder = world(None), build_ladder(kind, simulate(random, 500), 1000, settings)
    kept, saving, results = {None: 1.0}, {None: 0.0}, []
    for _ in range(trials):
        rule = certify(ladder, simulate(random, 1000), settings)
        if rule not in kept:
            outcome = world(rule)
            kept[rule], saving[rule] = (
                outcome.f1.sum() / natural.f1.sum(),
                outcome.loops_saved(natural),
            )
        results.append((kept[rule] >= 0.98, saving[rule]))
    held, saved_loops = np.mean(results, axis=0)
    print(f"held in {held:.1%} of {trials}, saving {saved_loops:.1%} of the loops")
    assert held >= confidence
    # A guarantee that held by never stopping, or by far too much caution, would be no use.
    assert saved_loops > 0.2 and (held < 1 or kind is FourState)
