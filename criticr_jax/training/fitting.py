"""Runs the training loop in the fastest layout that fits the devices."""

import logging
from collections.abc import Callable
from typing import Any

import jax

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.hosts import Hosts
from criticr_jax.data.locations import Location
from criticr_jax.models.machine import GIB
from criticr_jax.models.runtime import compiling_for
from criticr_jax.training.layout import Layout, StepSize
from criticr_jax.training.loop import Task, fit
from criticr_jax.training.mesh import Placement
from criticr_jax.training.serialization import serialize_layout
from criticr_jax.training.settings import LoopSettings
from criticr_jax.training.update import StepTooLargeError

logger = logging.getLogger(__name__)


def fit_in_memory(
    make_task: Callable[[Layout, Placement], Task],
    size: StepSize,
    settings: LoopSettings,
    out: Location,
    hosts: Hosts,
) -> dict[str, Any]:
    memory = size.machine.device_memory
    for layout in size.layouts(settings):
        logger.info("%s", layout)
        task = make_task(layout, Placement.on(jax.devices(), layout.parts))
        try:
            with compiling_for(jax.device_count()):
                outcome = fit(task, settings, out, hosts, memory)
        except StepTooLargeError:
            logger.info("The compiled step does not fit in a device's memory.")
            continue
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise CriticrError(
                "The device ran out of memory, perhaps since another program holds some. Repeat "
                f"the command with --tokens-per-chunk {layout.tokens_per_chunk // 2}; the loss "
                "stays the same."
            ) from error
        return outcome | {"layout": serialize_layout(layout)}
    raise CriticrError(
        f"A training step does not fit in the {memory / GIB:.1f} GiB of a device. "
        "Leave --tokens-per-chunk, --sharding and --remat unset, use more devices, or lower "
        "--max-length or --batch-size."
    )
