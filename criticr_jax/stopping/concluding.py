"""From features to the result: fits the heads, chooses the rule, and scores both."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from criticr_jax.stopping.analysis import analyze
from criticr_jax.stopping.candidates import CANDIDATES, FEATURE_SETS, WINDOWS
from criticr_jax.stopping.choosing import choose_rule, score_rules
from criticr_jax.stopping.features import FEATURES, LISTS, features_in, sources_of
from criticr_jax.stopping.head_fitting import Wanted
from criticr_jax.stopping.heads import Head
from criticr_jax.stopping.relations import RELATIONS, Target
from criticr_jax.stopping.rules import Description
from criticr_jax.stopping.scoring import correlate
from criticr_jax.stopping.serialization import serialize_description
from criticr_jax.stopping.settings import StopperSettings
from criticr_jax.stopping.store import TERMS, Store
from criticr_jax.stopping.study import Sample, Study

_FINAL_ANSWERS = "These trajectories have final answers alone, so this stopper does not stop early."


def conclude(study: Study, store: Store, settings: StopperSettings) -> dict[str, Any]:
    targets: list[Target] = ["quality"] if settings.final_answers else ["utility", "quality"]
    table = {
        (name, target, window): Wanted(features, window, target)
        for name, families in FEATURE_SETS.items()
        if (features := _usable(study, families, targets))
        for target, window in itertools.product(targets, WINDOWS)
    }
    competing = {
        name: {t: Wanted(candidate.features, settings.window, t) for t in candidate.kind.reads}
        for name, candidate in CANDIDATES.items()
        if study.has(candidate.features) and not settings.final_answers
    }
    fitted = study.fit(itertools.chain(table.values(), *(w.values() for w in competing.values())))
    predictions = _score_predictors(study.part("test"), {k: fitted[w] for k, w in table.items()})
    if settings.final_answers:
        never_stops = serialize_description(Description())
        return {"verdict": _FINAL_ANSWERS, "stopper": never_stops, **predictions}
    heads = {name: {t: fitted[w] for t, w in own.items()} for name, own in competing.items()}
    choice = choose_rule(study, heads, settings)
    store.write_heads(heads[choice.name])
    sources = CANDIDATES[choice.name].sources if choice.rule else []
    described = Description(
        name=choice.name if choice.rule else None,
        rule=choice.rule,
        sources=[source for source in sources if source in study.whole.costs],
        needs_local_index=LISTS in sources and (store.folder / TERMS).is_file(),
    )
    return {
        "verdict": choice.verdict,
        "stopper": serialize_description(described),
        **score_rules(study, heads, choice),
        **predictions,
        "analysis": analyze(study.whole.runs),
    }


def _usable(study: Study, families: Sequence[str], targets: Sequence[Target]) -> tuple[str, ...]:
    """None of a set's features if some are lacking. With no probes, no utility is predicted."""
    features = features_in(families)
    if "utility" not in targets:
        if "probe" in families:
            return ()
        features = tuple(name for name in features if not name.startswith("u_"))
    return features if study.has(features) else ()


def _score_predictors(
    test: Sample, heads: Mapping[tuple[str, Target, int], Head]
) -> dict[str, Any]:
    actual, questions = test.runs.targets, test.runs.questions[test.runs.run_of]
    correlations: dict[str, Any] = {}
    for (name, target, window), head in heads.items():
        cell = correlate(test.predict(head), actual[target], questions)
        correlations.setdefault(name, {}).setdefault(target, {})[str(window)] = cell
    regressors = {
        feature: correlate(test.values[:, FEATURES.index(feature)], actual[target], questions)
        for name, relation in RELATIONS.items()
        if name in test.costs
        for feature, target in relation.outputs.items()
    }
    scored = {name: cell for name, cell in regressors.items() if cell["r"]}
    never_seen = np.array(FEATURES)[np.isnan(test.values).all(0)].tolist()
    missing = [name for name in never_seen if sources_of([name])[0] not in RELATIONS]
    return {"correlations": correlations, "regressors": scored, "missing_features": missing}
