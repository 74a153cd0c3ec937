"""Probes: branches off a transcript that make the reasoner answer, and leave it untouched."""

import math
from typing import Any

from criticr_jax.agent.roles import CallFailed, ContextLimit, Episode, Prober, Reasoner
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.trajectories import EndReason, Probe, Trajectory


def as_prober(reasoner: Any) -> Prober:
    if not hasattr(reasoner, "probe"):
        raise CriticrError(
            f"{type(reasoner).__name__} cannot be probed or stopped early. "
            "Give it the method probe(episode, iteration)."
        )
    return reasoner


async def take_probe(prober: Prober, episode: Episode, iteration: int) -> Probe:
    """Records it, once. A failed call ends no question: the probe then has no answer."""
    if taken := [probe for probe in episode.probes if probe.iteration == iteration]:
        return taken[0]
    probe, before = Probe(iteration=iteration), episode.cost_of("probe").model_copy()
    try:
        found = await prober.probe(episode, iteration)
        probe.answer = found.text.strip() or None
        if probe.answer and found.confidence is not None and math.isfinite(found.confidence):
            probe.confidence = found.confidence
    except CallFailed as error:
        probe.error = episode.error = str(error)
    except ContextLimit:
        probe.error = episode.error = "a probe does not fit the context: raise --context-tokens"
    probe.usage = episode.cost_of("probe").since(before)
    episode.probes.append(probe)
    return probe


class SavedRunProber:
    """Stands in for the search loop, to probe trajectories that are already finished."""

    def __init__(self, reasoner: Reasoner) -> None:
        self._reasoner, self._prober = reasoner, as_prober(reasoner)

    def begin(self, saved: Trajectory) -> Episode:
        # Imported transcripts often lack their prompt.
        prompt = saved.transcript.prompt or self._reasoner.prompt(saved.question)
        transcript = saved.transcript.model_copy(update={"prompt": prompt})
        kept = [probe for probe in saved.probes if probe.error is None]
        return Episode(saved.question, transcript, saved.searches, probes=kept)

    async def run(self, saved: Trajectory, episode: Episode) -> Trajectory:
        for iteration in range(len(saved.transcript.turns)):
            await take_probe(self._prober, episode, iteration)
        return self.record(saved, episode, saved.end_reason)

    def record(self, saved: Trajectory, episode: Episode, end_reason: EndReason) -> Trajectory:
        usage = saved.usage.copy()
        if spent := episode.usage.get("probe"):
            usage["probe"] = spent.plus(usage.get("probe"))
        is_mended = any(probe.error == saved.error for probe in saved.probes)
        changes = {
            "probes": sorted(episode.probes, key=lambda probe: probe.iteration),
            "error": episode.error or (None if is_mended else saved.error),
            "end_reason": end_reason,
            "usage": usage,
        }
        return saved.model_copy(update=changes)
