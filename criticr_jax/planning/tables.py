"""A plan as a person reads it."""

from collections.abc import Mapping
from typing import Any

from criticr_jax.evaluation.tables import Table
from criticr_jax.models.machine import GIB

SIZES = "device_memory", "host_memory", "disk"


def plan_tables(plan: Mapping[str, Any]) -> list[Table]:
    stages = [
        [
            name,
            *(_in_gib(stage[size]) for size in SIZES),
            ", ".join(f"{key} {value}" for key, value in stage.items() if key not in SIZES),
        ]
        for name, stage in plan["stages"].items()
    ]
    calls = [
        [role, f"{count['expected']:,}", f"{count['most']:,}"]
        for role, count in plan["llm_calls"].items()
    ]
    return [
        Table("Estimated GiB", ["Stage", "Each device", "Each host", "Disk", "Choices"], stages),
        *([Table("LLM calls", ["Role", "Expected", "At most"], calls)] if calls else []),
    ]


def plan_notes(plan: Mapping[str, Any]) -> list[str]:
    machine = plan["machine"]
    return [
        f"For {plan['passages']:,} passages, {plan['pairs']:,} pairs and {plan['parameters']:,} "
        f"parameters, on {machine['hosts']} host(s) with {_in_gib(machine['host_memory'])} GiB "
        f"and {machine['devices_per_host']} {machine['platform']} device(s) of "
        f"{_in_gib(machine['device_memory'])} GiB each.",
        f"With all its indexes the run takes {_in_gib(plan['disk'])} GiB of disk. "
        "The LLMs' own memory is not counted.",
        *(plan["problems"] or ["It fits."]),
    ]


def _in_gib(size: int) -> str:
    return f"{size / GIB:,.2f}" if size else "-"
