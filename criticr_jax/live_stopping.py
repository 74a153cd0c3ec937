"""Puts a fitted stopper, or a fixed cap, behind the search loop's `Stopper` protocol."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np
import pydantic_core

from criticr_jax.agent.assembly import describe_agent
from criticr_jax.agent.roles import CallFailed, Episode, Stopper
from criticr_jax.agent.settings import BUILTIN
from criticr_jax.configs import AgentConfig
from criticr_jax.data.batching import Batcher
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.folders import Folder, describe_differences, omit_defaults, open_folder
from criticr_jax.data.locations import Location
from criticr_jax.data.retriever import Retriever
from criticr_jax.retrieval.remote import SearchFailed
from criticr_jax.stopping.iterations import iteration_of
from criticr_jax.stopping.rules import Cap, is_consulted
from criticr_jax.stopping.stopper import FittedStopper, Watch

logger = logging.getLogger(__name__)


class LiveStopper:
    def __init__(self, fitted: FittedStopper, executor: Executor | None = None) -> None:
        self.reads_probes, self._rule = fitted.reads_probes, fitted.rule
        self._decider = lambda: Batcher(fitted, executor)
        self._decide = self._decider()

    async def decide(self, episode: Episode, *, has_answer: bool) -> int | None:
        if not is_consulted(self._rule, np.array(has_answer)):
            return None
        latest = (
            iteration_of(episode, len(episode.searches)),
            episode.notes.setdefault(self, Watch()),
        )
        try:
            decision = await self._decide(latest)
        except SearchFailed:
            # Alone, in case another question's query failed the batch.
            try:
                decision = await self._decider()(latest)
            except SearchFailed as error:
                raise CallFailed(f"The retriever failed for the stopper: {error}") from None
        episode.cost_of("stopper").calls += 1
        episode.cost_of("stopper").prompt_tokens += decision.tokens
        episode.cost_of("retriever").calls += decision.retrievals
        return decision.answer_from


def describe_stopping(config: AgentConfig) -> dict[str, Any]:
    """Only what is in use, since stored manifests lack these."""
    described = omit_defaults(
        {"probe": config.probe, "stop_after": config.stop_after},
        {"probe": False, "stop_after": None},
    )
    if config.stopper:
        folder = _open_stopper(config.stopper, config)
        assert folder.result is not None
        described["stopper"] = fingerprint_values([folder.inputs, folder.result["stopper"]])
    return described


def prepare_stopper(
    config: AgentConfig, retriever: Retriever
) -> Callable[[Executor], Stopper | None]:
    """Loads it at once, so that a fault shows before an engine starts."""
    fitted = FittedStopper(Cap(searches=config.stop_after), {}, {}) if config.stop_after else None
    if config.stopper:
        folder = _open_stopper(config.stopper, config)
        if (fitted := FittedStopper.open(folder, retriever, config.kernels)) is None:
            logger.warning("%s certified no saving, and stops no question early.", folder.path)
        elif changes := _differences(folder.inputs["agent"], config, retriever):
            logger.warning(
                "%s was fitted for another agent or index, so its guarantee does not hold: %s.",
                *(folder.path, changes),
            )
    return lambda executor: LiveStopper(fitted, executor) if fitted else None


def _open_stopper(path: Location, config: AgentConfig) -> Folder:
    folder = open_folder(path, "stopper")
    assert folder.result is not None
    fitted_for = folder.result["protocol"]
    if fitted_for != (protocol := BUILTIN if config.reasoner == BUILTIN else config.protocol):
        raise CriticrError(
            f"{path} was fitted for the protocol {fitted_for}, and this agent's is {protocol}. "
            "Fit a stopper on this agent's own trajectories."
        )
    return folder


def _differences(fitted_for: Mapping[str, Any], config: AgentConfig, retriever: Retriever) -> str:
    now = {"index": getattr(retriever, "fingerprint", None), **describe_agent(config)}
    now.pop("probe_tokens", None)
    return (
        describe_differences(fitted_for, pydantic_core.to_jsonable_python(now))
        if fitted_for
        else ""
    )
