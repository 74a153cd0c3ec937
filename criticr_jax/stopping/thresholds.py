"""Orders a rule's thresholds on validation questions, and certifies one on others."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np
import scipy.special

from criticr_jax.stopping.guarantee import count_passed
from criticr_jax.stopping.replay import Replay
from criticr_jax.stopping.rules import Cap, FourState, LittleToGain, Rule, gain_per_search
from criticr_jax.stopping.settings import RuleSettings

_QUALITIES = np.arange(1, 20) / 20
_UTILITIES = (-1.0, -0.1, -0.05, 0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6)
_STEPS, _WORTH_SKIPPING = 50, 0.1


@dataclasses.dataclass(frozen=True)
class Ladder:
    rules: Sequence[Rule]
    """From the most cautious to the boldest."""
    expected_saving: float
    """The share of the cost that the rule which will be certified is expected to save."""


@dataclasses.dataclass(frozen=True)
class _Rung:
    rule: Rule
    loops_saved: float
    cost_saved: float
    margin: float
    spread: float


def build_ladder(
    kind: type[Rule], validation: Replay, calibration_questions: int, settings: RuleSettings
) -> Ladder:
    natural = validation(None)

    def measure(rule: Rule) -> _Rung:
        outcome = validation(rule)
        margins = outcome.margins(natural, settings.keep_quality)
        # With one loss that the sample may lack, as the guarantee's own test assumes.
        spread = math.sqrt(margins.var() + 1 / len(margins))
        saved = outcome.loops_saved(natural), outcome.cost_saved(natural)
        return _Rung(rule, *saved, margins.mean(), spread)

    useful = [rung for rung in map(measure, _every_rule(kind, validation)) if rung.loops_saved > 0]
    useful.sort(key=lambda rung: rung.loops_saved)
    # Of the thresholds that save about as much, the safest.
    rungs = [
        max(alike, key=lambda rung: rung.margin / rung.spread)
        for _, alike in itertools.groupby(useful, lambda rung: int(rung.loops_saved * _STEPS))
    ]
    if not rungs:
        return Ladder([], 0.0)
    margins, spreads, loops, costs = np.transpose(
        [(r.margin, r.spread, r.loops_saved, r.cost_saved) for r in rungs]
    )
    needed = scipy.special.ndtri(settings.confidence) * spreads / math.sqrt(calibration_questions)
    doubt = spreads * math.sqrt(1 / len(natural.f1) + 1 / calibration_questions)
    passes = scipy.special.ndtr((margins - needed) / doubt)

    def expected(savings: np.ndarray, start: int) -> float:
        reached = np.minimum.accumulate(passes[start:])
        return float((reached - np.append(reached[1:], 0)) @ savings[start:])

    # Where late searches spoil answers, a bold rule is safer than a cautious one, and goes first.
    # By loops, since a rule that costs more than it saves would do best by failing its test.
    by_start = np.array([expected(loops, start) for start in range(len(rungs))])
    start = int(np.argmax(by_start >= (1 - _WORTH_SKIPPING) * by_start.max()))
    return Ladder([rung.rule for rung in rungs[start:]], expected(costs, start))


def certify(ladder: Ladder, calibration: Replay, settings: RuleSettings) -> Rule | None:
    """The boldest rule that keeps the quality, at the stated confidence."""
    natural, keep = calibration(None), settings.keep_quality
    margins = (calibration(rule).margins(natural, keep) for rule in ladder.rules)
    passed = count_passed(margins, keep, settings.confidence)
    return ladder.rules[passed - 1] if passed else None


def _every_rule(kind: type[Rule], validation: Replay) -> list[Rule]:
    runs = validation.runs
    if kind is Cap:
        return [Cap(searches=searches) for searches in range(1, runs.exists.shape[1] + 1)]
    if kind is FourState:
        return [FourState(quality=p, utility=u) for p in _QUALITIES for u in _UTILITIES]
    gains = gain_per_search(validation.predicted)[runs.by_run(~runs.has_answer)]
    if not len(gains):
        return []
    cuts = np.quantile(gains, np.linspace(0, 1, 2 * _STEPS + 1)[1:])
    return [LittleToGain(least_gain=cut) for cut in np.unique(cuts + 1e-6)]
