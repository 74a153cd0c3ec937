"""`plan`: a recipe's memory, disk and LLM calls, and what of it cannot fit."""

import collections
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from criticr_jax.agent.settings import NO_CRITIC, AgentSettings
from criticr_jax.configs import PlanConfig
from criticr_jax.data.hosts import Hosts
from criticr_jax.models.machine import GIB, Machine
from criticr_jax.planning import needs
from criticr_jax.planning.tables import SIZES
from criticr_jax.planning.workload import Workload, measure_workload
from criticr_jax.retrieval.scann_parts import SCANN_MISSING, scann_is_installed

_REMEDIES = {
    "index": "Lower --shard-rows or --scann-memory-gib, or choose a smaller model",
    "collect": "Use --kind exact, which streams vectors, or --retriever-device cpu",
    "train": "Leave --sharding, --remat and --tokens-per-chunk unset, use more devices, "
    "or lower --max-length or --batch-size",
    "export": "Use a larger host, or a smaller model",
}


def make_plan(config: PlanConfig, hosts: Hosts) -> dict[str, Any]:
    work = measure_workload(config, hosts)
    stages = needs.estimate_needs(work)
    experiment = work.experiment
    given = sum(other.index is not None for other in experiment.others.values())
    trainings = len(experiment.trained) * config.rounds
    indexes = len(experiment.retrievers) - given + trainings - len(experiment.trained)
    copies = {"index": indexes, "collect": 1, "train": trainings * len(experiment.variants)}
    disk = round(sum(s.disk * copies.get(n, trainings) for n, s in stages.items()))
    return {
        "passages": work.passages,
        "training_questions": work.training_questions,
        "eval_questions": work.eval_questions,
        "pairs": work.pairs,
        "parameters": work.model.encoder.parameters,
        "machine": _serialize_machine(work.machine),
        "stages": {
            name: {key: round(getattr(stage, key)) for key in SIZES} | stage.choices
            for name, stage in stages.items()
        },
        "disk": disk,
        "llm_calls": _llm_calls(work),
        "problems": [*_memory_problems(work, stages), *_disk_problems(config, disk)],
    }


def _serialize_machine(machine: Machine) -> dict[str, Any]:
    return {
        "platform": machine.platform,
        "hosts": machine.hosts,
        "devices_per_host": machine.devices_per_host,
        "device_memory": machine.device_memory,
        "host_memory": machine.host_memory,
    }


def _llm_calls(work: Workload) -> dict[str, dict[str, int]]:
    """Without retries. The built-in agent's roles call no LLM."""
    totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for arm, questions in work.collections:
        limits = arm.agent.max_searches, arm.agent.refinements + 1
        usual = map(min, (needs.SEARCHES_PER_QUESTION, needs.ATTEMPTS_PER_SEARCH), limits)
        for case, sizes in (("expected", usual), ("most", limits)):
            for role, calls in _calls_for_a_question(arm.agent, *sizes).items():
                totals[role][case] += round(questions * calls)
    return {role: dict(cases) for role, cases in totals.items()}


def _calls_for_a_question(
    agent: AgentSettings, searches: float, attempts: float
) -> dict[str, float]:
    judged = searches * (agent.critic != NO_CRITIC)
    roles = {
        "reasoner": {"reasoner": searches + 1, "trace": judged * attempts * agent.traces},
        "critic": {"judge": judged * attempts, "refiner": judged * (attempts - 1)},
    }
    return {role: calls for model in agent.endpoints for role, calls in roles[model].items()}


def _memory_problems(work: Workload, stages: Mapping[str, needs.Needs]) -> Iterator[str]:
    if stages["index"].choices["kind"] == "scann" and not scann_is_installed():
        yield f"{SCANN_MISSING} Elsewhere, use --kind exact."
    for name, stage in stages.items():
        for place in ("device", "host"):
            needed, free = (getattr(owner, f"{place}_memory") for owner in (stage, work.machine))
            if needed > free:
                yield (
                    f"{name} needs about {needed / GIB:.1f} GiB on a {place}, which has "
                    f"{free / GIB:.1f} free. {_REMEDIES[name]}."
                )


def _disk_problems(config: PlanConfig, needed: int) -> Iterator[str]:
    if not isinstance(config.out, Path):
        return
    out = config.out.absolute()
    # A resumed run has already written some of it.
    needed -= sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    free = shutil.disk_usage(next(path for path in (out, *out.parents) if path.exists())).free
    if needed > free:
        yield (
            f"The run needs about {needed / GIB:.1f} GiB of disk, and {config.out} has "
            f"{free / GIB:.1f} free. Choose another --out, or free some space."
        )
