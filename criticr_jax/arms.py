"""The systems that a run compares, and the retrievers that they need."""

import contextlib
import dataclasses
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from criticr_jax.agent.settings import MOST_PASSAGES, NO_CRITIC, AgentSettings
from criticr_jax.configs import OtherRetriever, RecipeSettings
from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.training.settings import MAIN, Variant

BASELINE, BASE = "baseline", "base"
TRAINED = {"trained": {}, "trained-no-feedback": {"traces": False}}
"""The retrievers that a run can train, with what differs when their trajectories are collected."""


@dataclasses.dataclass(frozen=True)
class Arm:
    retriever: str
    agent: AgentSettings
    against: str | None
    """The arm that its gains are over."""


@dataclasses.dataclass(frozen=True)
class Experiment:
    arms: Mapping[str, Arm]
    others: Mapping[str, OtherRetriever]
    """The retrievers in use that the recipe describes."""
    trained: Mapping[str, Arm]
    """For each retriever to train, how its trajectories are collected."""
    variants: Mapping[str, Variant]
    """The ways to train each of them."""

    @property
    def collections(self) -> list[Arm]:
        return [*self.trained.values(), *self.arms.values()]

    @property
    def retrievers(self) -> list[str]:
        return list(dict.fromkeys(arm.retriever for arm in self.collections))


def design_experiment(config: RecipeSettings) -> Experiment:
    standard = _standard_arms(config)
    taken = (config.arms.keys() & {*standard, "train"}) | (config.retrievers.keys() & TRAINED)
    if taken := taken | (config.variants.keys() & {MAIN}):
        raise CriticrError(f"The name {name_some(taken)} is one of run's own. Choose another.")
    described = {name: standard[name] for name in (BASELINE, *config.systems)} | config.arms
    others, arms = {}, {}
    for name, settings in config.retrievers.items():
        with _within(f"retrievers.{name}"):
            others[name] = OtherRetriever(**settings)
    if BASE in others and others[BASE].index is None:
        raise CriticrError("retrievers.base can only give an index. Name its model with --model.")
    for name, settings in described.items():
        with _within(f"arms.{name}"):
            arms[name] = arm = _build_arm(config, others, name, **settings)
            if arm.against is not None and arm.against not in described.keys() - {name}:
                raise CriticrError(f"against must be another arm: {name_some(described)}.")
    used = {BASE} | {arm.retriever for arm in arms.values()}
    trained = {n: _build_arm(config, others, n, **TRAINED[n]) for n in TRAINED if n in used}
    variants = {}
    for name, settings in {MAIN: {}, **config.variants}.items():
        with _within(f"variants.{name}"):
            variants[name] = Variant.taken_from(config, **settings)
    return Experiment(arms, {n: o for n, o in others.items() if n in used}, trained, variants)


def _standard_arms(config: RecipeSettings) -> dict[str, dict[str, Any]]:
    alone = {"critic": NO_CRITIC}
    # As many passages as the critic may have retrieved in one search.
    budget = min(config.k * (config.refinements + 1), MOST_PASSAGES)
    return {
        BASELINE: alone,
        "equal-budget": alone | {"k": budget},
        "critic-r-zero": {},
        "critic-embed": alone | {"retriever": "trained"},
        "critic-r": {"retriever": "trained"},
        "no-feedback": alone | {"retriever": "trained-no-feedback"},
    }


def _build_arm(
    config: RecipeSettings,
    others: Mapping[str, OtherRetriever],
    name: str,
    /,
    retriever: Any = BASE,
    against: Any = BASELINE,
    **changes: Any,
) -> Arm:
    if str(retriever) not in (known := [BASE, *TRAINED, *others]):
        raise CriticrError(f"There is no retriever {retriever}. Name one of: {name_some(known)}.")
    retriever = str(retriever)
    implied = _where_the_models_are(config, changes)
    if retriever in TRAINED:
        # It is trained on the reasoner's own queries.
        implied["query_template"] = "{query}"
    elif retriever in others and (retriever != BASE or others[BASE].query_template):
        implied["query_template"] = others[retriever].query_template or "{query}"
    agent = AgentSettings.taken_from(config, **implied | changes)
    agent = AgentSettings.taken_from(agent, **_keys_for(agent, config) | changes)
    # Taking the critic away must change nothing else.
    if agent.critic == NO_CRITIC and agent.skip_rejected is None and config.loop.skip_rejected:
        agent = AgentSettings.taken_from(agent, skip_rejected=True)
    return Arm(retriever, agent, None if name == BASELINE else str(against))


def _where_the_models_are(config: RecipeSettings, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A model's servers and options stay with it, and do not pass to another."""
    implied: dict[str, Any] = {}
    if (reasoner := changes.get("reasoner", config.reasoner)) != config.reasoner:
        implied |= {"reasoner_url": None, "reasoner_tokenizer": None, "reasoner_options": {}}
    if (changes.get("critic", config.critic) or reasoner) != config.critic_model:
        implied |= {"critic_url": None, "critic_options": {}}
    elif reasoner != config.reasoner and "critic" in config.endpoints:
        implied["critic_url"] = config.endpoints["critic"].urls or None
    return implied


def _keys_for(agent: AgentSettings, config: RecipeSettings) -> dict[str, str | None]:
    """Each host gets the key that the run sends it, and a new host gets none."""
    known = [*(config.critic_url or ()), *(config.reasoner_url or ())]
    keys = {urllib.parse.urlsplit(url).hostname: config.key_variable(url) for url in known}
    chosen = {}
    for role, urls in (("reasoner", agent.reasoner_url), ("critic", agent.critic_url)):
        if urls and urls != getattr(config, f"{role}_url"):
            first, *rest = {keys.get(urllib.parse.urlsplit(url).hostname) for url in urls}
            chosen[f"{role}_key_variable"] = None if rest else first
    return chosen


@contextlib.contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except CriticrError as error:
        raise CriticrError(f"In {place}: {error}") from None
