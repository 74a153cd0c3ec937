"""Chooses a rule on validation questions, certifies it, and scores it beside the others."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from criticr_jax.stopping.candidates import CANDIDATES, PAPERS_THRESHOLDS
from criticr_jax.stopping.guarantee import fewest_questions
from criticr_jax.stopping.heads import Head
from criticr_jax.stopping.relations import Target
from criticr_jax.stopping.replay import Outcome, Replay
from criticr_jax.stopping.rules import Cap, FourState, Rule
from criticr_jax.stopping.scoring import score_outcome
from criticr_jax.stopping.serialization import serialize_rule
from criticr_jax.stopping.settings import RuleName, RuleSettings
from criticr_jax.stopping.study import Study
from criticr_jax.stopping.thresholds import Ladder, build_ladder, certify

Heads = Mapping[RuleName, Mapping[Target, Head]]


@dataclasses.dataclass(frozen=True)
class Contender:
    ladder: Ladder
    certified: Rule | None
    saves_cost: bool


@dataclasses.dataclass(frozen=True)
class Choice:
    name: RuleName
    rule: Rule | None
    """None if no saving could be certified."""
    verdict: str
    contenders: Mapping[RuleName, Contender]


def choose_rule(study: Study, heads: Heads, settings: RuleSettings) -> Choice:
    """Calibration questions set a rule's threshold, and have no say in which rule is taken."""
    natural, contenders = Replay(study.part("calibration").runs)(None), {}
    for name, own_heads in heads.items():
        candidate = CANDIDATES[name]
        validation = study.part("validation").replay(candidate, own_heads)
        calibration = study.part("calibration").replay(candidate, own_heads)
        ladder = build_ladder(candidate.kind, validation, len(natural.f1), settings)
        rule = certify(ladder, calibration, settings)
        contenders[name] = Contender(ladder, rule, calibration(rule).cost_saved(natural) > 0)
    best = max(contenders, key=lambda name: contenders[name].ladder.expected_saving)
    name = best if settings.rule == "auto" else settings.rule
    chosen = contenders[name]
    if settings.thresholds:
        quality, utility = settings.thresholds
        verdict = f"The rule {name} has thresholds that were set by hand, and no guarantee."
        return Choice(name, FourState(quality=quality, utility=utility), verdict, contenders)
    rule = chosen.certified if chosen.saves_cost or settings.rule != "auto" else None
    return Choice(name, rule, _verdict(name, chosen, natural.f1, settings), contenders)


def _verdict(name: RuleName, chosen: Contender, f1: np.ndarray, settings: RuleSettings) -> str:
    keep, confidence = settings.keep_quality, settings.confidence
    promise = f"keeps {100 * keep:g}% of the F1 with {100 * confidence:g}% confidence"
    if chosen.certified:
        verdict = f"The rule {name} {promise}, by a test on {len(f1):,} calibration questions."
        if not chosen.saves_cost:
            verdict += " But it costs more than it saves"
            verdict += ", so this stopper does not stop early" * (settings.rule == "auto")
            verdict += ". Check --reasoner-billions and --prompt-token-cost."
        return verdict
    remedy = f"The rule tested was {name}. Collect more questions, or lower --keep-quality."
    if not f1.any():
        remedy = "The agent got none of them right."
    elif len(f1) < (least := fewest_questions(f1.mean(), keep, confidence)) < math.inf:
        remedy = f"Even a rule that changed no answer would need {least:,.0f}: collect more."
    return (
        f"The {len(f1):,} calibration questions cannot support any saving that {promise}, so this "
        f"stopper does not stop early. {remedy}"
    )


def score_rules(study: Study, heads: Heads, choice: Choice) -> dict[str, Any]:
    test = study.part("test")
    plain = Replay(test.runs)
    natural = plain(None)
    caps = [Cap(searches=most) for most in range(1, test.runs.searches.max())]
    capped = list(map(plain, caps))
    replays = {name: test.replay(CANDIDATES[name], own) for name, own in heads.items()}

    def score(replay: Replay, rule: Rule | None) -> dict[str, Any]:
        return {"rule": serialize_rule(rule), **score_outcome(replay(rule), natural, capped)}

    def trace(name: RuleName) -> list[dict[str, float]]:
        outcomes = map(replays[name], choice.contenders[name].ladder.rules)
        return list(map(_serialize_means, outcomes))

    rules = {"chosen": score(replays[choice.name], choice.rule)}
    for name, contender in choice.contenders.items():
        expected = {"expected_cost_saved": contender.ladder.expected_saving}
        rules[name] = score(replays[name], contender.certified) | expected
    if "paper" in replays:
        rules["paper's thresholds"] = score(replays["paper"], PAPERS_THRESHOLDS)
    return {
        "natural": _serialize_means(natural),
        "rules": rules | {f"cap {cap.searches}": score(plain, cap) for cap in caps},
        "trade_offs": {name: trace(name) for name in replays},
    }


def _serialize_means(outcome: Outcome) -> dict[str, float]:
    return {"f1": outcome.f1.mean(), "loops": outcome.loops.mean(), "cost": outcome.cost.mean()}
