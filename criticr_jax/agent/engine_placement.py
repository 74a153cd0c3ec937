"""Which GPUs each offline engine gets, and how much of their memory."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from criticr_jax.agent.settings import Endpoint

_PARALLEL = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_SHARED_MEMORY = 0.45


@dataclasses.dataclass(frozen=True)
class Placement:
    devices: tuple[str, ...]
    """Empty for whatever vLLM takes by itself."""
    options: dict[str, Any]


def place_engines(endpoints: Sequence[Endpoint], visible: Sequence[str]) -> list[Placement]:
    """An engine with no devices named takes free cards, or shares the first if too few are left."""
    free = [name for name in visible if not any(name in e.devices for e in endpoints)]
    chosen = []
    for endpoint in endpoints:
        devices, size = endpoint.devices, _cards_for(endpoint.engine_options)
        if not devices and len(free) >= size:
            devices, free = tuple(free[:size]), free[size:]
        chosen.append(devices or tuple(visible[:size]))
    cards = [name for devices in chosen for name in devices]
    placements = []
    for endpoint, devices in zip(endpoints, chosen, strict=True):
        options: dict[str, Any] = {}
        if len(devices) > 1 and not endpoint.engine_options.keys() & _PARALLEL:
            options["tensor_parallel_size"] = len(devices)
        if any(cards.count(name) > 1 for name in devices) or (not devices and len(chosen) > 1):
            options["gpu_memory_utilization"] = _SHARED_MEMORY
        placements.append(Placement(devices, options | dict(endpoint.engine_options)))
    return placements


def _cards_for(options: Mapping[str, Any]) -> int:
    return math.prod(int(options.get(name, 1)) for name in _PARALLEL)
