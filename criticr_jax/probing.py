"""`probe`: copies saved trajectories, with a probe after each thought."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

from criticr_jax.agent.probing import SavedRunProber
from criticr_jax.agent.protocols import PROTOCOLS
from criticr_jax.agent.settings import BUILTIN, NO_CRITIC
from criticr_jax.agent.tally import Tally
from criticr_jax.configs import ProbeConfig
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import claim_folder
from criticr_jax.data.question_queue import QuestionQueue
from criticr_jax.data.trajectories import Trajectory
from criticr_jax.data.trajectory_files import how_collected, of_one_protocol, read_trajectories
from criticr_jax.driving import fill_folder, share_devices

logger = logging.getLogger(__name__)

_INHERITED = {"context_tokens", "reasoner_options", "reasoner_tokenizer", "thinking_tokens"}


def probe_trajectories(config: ProbeConfig) -> dict[str, Any]:
    saved = read_trajectories(config.trajectories, skip_bad_lines=config.skip_bad_lines)
    if (first := next(saved, None)) is None:
        raise CriticrError("There are no trajectories to probe. Run `criticr collect` first.")
    collected = how_collected(config.trajectories)
    config = _as_collected(config, first.protocol, collected)
    checked = _fit_to_probe(of_one_protocol(itertools.chain([first], saved), first.protocol))
    with QuestionQueue(Trajectory, checked, *config.share) as questions:
        prober = {
            "reasoner_options": config.reasoner_options,
            "reasoner": config.reasoner,
            "protocol": config.protocol,
            "probe_tokens": config.probe_tokens,
            "precision": config.precision,
        }
        inputs = collected | {"trajectories": questions.fingerprint, "probe": prober}
        with claim_folder(config.out, "trajectories", inputs, share=config.share) as folder:
            if folder.result and not folder.result["incomplete_questions"]:
                return folder.result
            if config.uses_builtin:
                share_devices(config)
            tally = Tally(is_done=lambda run: run.is_probed, roles={"probe"})
            return fill_folder(
                config, folder, questions, lambda cast, _: SavedRunProber(cast.reasoner), tally
            )


def _as_collected(config: ProbeConfig, protocol: str, collected: dict[str, Any]) -> ProbeConfig:
    """The trajectories decide the protocol and what is left unset. No critic is needed."""
    if (protocol == BUILTIN) != (config.reasoner == BUILTIN):
        remedy = "--reasoner builtin" if protocol == BUILTIN else "--reasoner the LLM that did"
        raise CriticrError(f"{config.reasoner} did not write these trajectories. Give {remedy}.")
    if (wrote := collected.get("reasoner", config.reasoner)) != config.reasoner:
        logger.warning("%s wrote these trajectories. A stopper needs that model's probes.", wrote)
    unset = _INHERITED - config.model_fields_set
    changes = {name: value for name, value in collected.items() if name in unset}
    # Probes alone are written, so the turns' budgets need no room.
    changes |= dict.fromkeys(
        ("reasoner_tokens", "trace_tokens", "critic_tokens"), config.probe_tokens
    )
    changes |= {"critic": NO_CRITIC, "critic_url": None}
    if protocol == BUILTIN:
        known = collected.get("builtin_searches", "two") if "reasoner" in collected else None
        changes["builtin_searches"] = known or config.builtin_searches
    elif protocol in PROTOCOLS:
        changes["protocol"] = protocol
    else:
        raise CriticrError(
            f"These trajectories have the protocol {protocol!r:.60}, which only their own "
            "reasoner can probe. Collect them with SearchLoop(..., probe=True)."
        )
    return ProbeConfig.taken_from(config, **changes)


def _fit_to_probe(saved: Iterator[Trajectory]) -> Iterator[Trajectory]:
    seen = set()
    for run in saved:
        if run.key in seen:
            raise CriticrError(
                f"Question {run.dataset}/{run.id} is in two of the sources. Probe each into a "
                "folder of its own; fit-stopper takes several."
            )
        seen.add(run.key)
        if run.searches and not run.transcript.turns:
            raise CriticrError(
                f"Question {run.id} was imported with no transcript, so it cannot be probed. "
                "Convert a file that holds the agent's text."
            )
        yield run
