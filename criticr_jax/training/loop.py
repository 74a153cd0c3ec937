"""The one training loop: steps, validation, checkpoints and curves."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from typing import Any

import grain
import jax
import numpy as np

from criticr_jax.data.hosts import Hosts
from criticr_jax.data.locations import Location
from criticr_jax.data.termination import TERMINATED, on_sigterm
from criticr_jax.models.runtime import compile_function
from criticr_jax.training.checkpoints import Checkpoints, Epochs
from criticr_jax.training.curves import CURVES
from criticr_jax.training.mesh import Placement
from criticr_jax.training.pacing import Pacer
from criticr_jax.training.settings import LoopSettings
from criticr_jax.training.step_log import open_step_log
from criticr_jax.training.update import Metrics, Objective, Update

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    objective: Objective
    weights: Any
    placement: Placement
    training: grain.MapDataset
    """This process's rows of the batches of all epochs, in order, all of one shape."""
    epochs: int
    validation: grain.MapDataset


def fit(
    task: Task, settings: LoopSettings, out: Location, hosts: Hosts, device_memory: int
) -> dict[str, Any]:
    """Trains, or resumes. A step depends on its number and the saved state alone."""
    steps, placement = len(task.training), task.placement
    update = Update(task.objective, task.weights, settings, steps, placement)
    update.compile(placement.place_batch(task.training[0]), device_memory)
    evaluate = compile_function(
        lambda weights, batch: task.objective(weights, batch, None),
        out_shardings=placement.everywhere,
    )
    with contextlib.ExitStack() as stack:
        # Entered first, so that a second SIGTERM cannot cut the last save short.
        pacer = Pacer(hosts, settings.checkpoint_seconds)
        stack.enter_context(on_sigterm(pacer.ask_to_stop))
        checkpoints = stack.enter_context(Checkpoints(out))
        step = first = checkpoints.latest_step or 0
        epochs: Epochs = []
        if first:
            logger.info("Resuming after step %d of %d.", first, steps)
            state, epochs = checkpoints.restore(first, update.state_shapes)
        else:
            state = update.begin(placement.place_weights(task.weights))
        curves = out / CURVES if hosts.is_leader else None
        log = stack.enter_context(open_step_log(curves, first, steps))
        started, pauses = time.monotonic(), 0.0
        waits: list[float] = []
        coming = _timing(_prefetch(task.training[first:], placement), waits)
        for step, batch in enumerate(coming, first + 1):
            state, metrics = update(state, batch, step)
            log.add(step, metrics)
            ends_epoch = step % (steps // task.epochs) == 0
            if not (pacer.wants_save(step) or ends_epoch):
                continue
            # Nothing is saved until every step so far is known to be finite.
            log.flush()
            paused, loss = time.monotonic(), None
            if ends_epoch:
                batches = _prefetch(task.validation, placement)
                loss = _mean_loss([jax.device_get(evaluate(state["weights"], b)) for b in batches])
                epochs = [*epochs, {"step": step, "validation_loss": loss}]
                log.add_validation(step, loss)
            checkpoints.save(step, state, epochs, loss)
            pacer.note_save()
            pauses += time.monotonic() - paused
            if pacer.stopping:
                break
        stepping = time.monotonic() - started - pauses - update.first_run_seconds
    if step < steps:
        logger.warning("Saved step %d and stopped, on SIGTERM. Repeat the command to resume.", step)
        raise SystemExit(TERMINATED)
    return {
        "steps": steps,
        "epochs": epochs,
        "best_step": checkpoints.best_step,
        "device_memory": update.device_memory,
        "first_step_seconds": update.compile_seconds + update.first_run_seconds,
        "seconds_per_step": stepping / (steps - first - 1) if steps > first + 1 else None,
        "share_waiting_for_input": sum(waits[1:]) / stepping if steps > first + 1 else None,
    }


def _prefetch(batches: grain.MapDataset, placement: Placement) -> Iterator[Any]:
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    # Only the packing runs in another thread. cuDNN captures the GPU's stream during a program's
    # first run, and that fails if a transfer starts meanwhile.
    return map(placement.place_batch, batches.to_iter_dataset(options))


def _timing(batches: Iterator[Any], waits: list[float]) -> Iterator[Any]:
    asked = time.monotonic()
    for batch in batches:
        waits.append(time.monotonic() - asked)
        yield batch
        asked = time.monotonic()


def _mean_loss(batches: list[Metrics]) -> float | None:
    if not batches:
        return None
    losses, sizes = ([float(batch[name]) for batch in batches] for name in ("loss", "examples"))
    return float(np.average(losses, weights=sizes))
