"""Asynchronous Orbax checkpoints: the latest, to resume from, and the best, to export."""

import contextlib
import json
import logging
import math
from collections.abc import Iterator
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from flax import nnx
from orbax.checkpoint import checkpoint_managers as policies

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import read_json
from criticr_jax.data.locations import Location
from criticr_jax.data.seals import require_whole, seal
from criticr_jax.data.storage import sizes_in
from criticr_jax.training.checkpoint_keys import deserialize_state, serialize_state

CHECKPOINTS = "checkpoints"
Epochs = list[dict[str, Any]]
"""One record for each finished epoch."""

# Orbax writes these once more as it commits a step.
_CHANGING = _COMMITTED, _METADATA = "commit_success.txt", "_CHECKPOINT_METADATA"
_CHECK_DISK = "Check the disk, then repeat the command."


class Checkpoints:
    """A context manager, which on leaving waits for the last save and raises if it failed.

    All processes open it together to write; any one of them may, to read.
    """

    def __init__(self, run_folder: Location, *, read_only: bool = False) -> None:
        self._folder = folder = (run_folder / CHECKPOINTS).absolute()
        self._saving = folder
        _check_latest_and_best(folder)
        best = policies.BestN(
            get_metric_fn=_rank, reverse=True, n=1, keep_checkpoints_without_metrics=False
        )
        own = jax.process_index()
        alone = (own, {own}, f"reader{own}") if read_only else ()
        options = ocp.CheckpointManagerOptions(
            # The one before the latest is there to fall back on.
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(2), best]),
            best_fn=_rank,
            best_mode="min",
            cleanup_tmp_directories=not read_only,
            create=not read_only,
            multiprocessing_options=ocp.options.MultiprocessingOptions(*alone),
            async_options=ocp.AsyncOptions(post_finalization_callback=self._seal),
        )
        with _explained(f"{folder} could not be opened", _CHECK_DISK):
            self._manager = ocp.CheckpointManager(str(folder), options=options)

    def __enter__(self) -> Self:
        # Orbax logs a traceback from each of its threads for an error that it also raises.
        logging.getLogger("absl").addFilter(_is_no_error)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            with self._while_saving():
                self._manager.close()
        finally:
            logging.getLogger("absl").removeFilter(_is_no_error)

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    @property
    def best_step(self) -> int | None:
        """The epoch of lowest validation loss; without validation, the latest step."""
        return self._manager.best_step()

    def save(self, step: int, state: dict[str, Any], epochs: Epochs, loss: float | None) -> None:
        with self._while_saving():
            self._manager.wait_until_finished()
        self._saving = self._folder / str(step)
        with self._while_saving():
            self._manager.save(
                step,
                # Orbax awaits items by name and stops at a failure. With the large one first,
                # nothing is still being written once a failure is reported.
                args=ocp.args.Composite(
                    arrays=ocp.args.PyTreeSave(serialize_state(state)),
                    history=ocp.args.JsonSave({"epochs": epochs}),
                ),
                metrics={"validation_loss": loss, "step": step},
                force=True,
            )

    def restore(self, step: int, shapes: dict[str, Any]) -> tuple[dict[str, Any], Epochs]:
        """Onto the shardings of `shapes`, whichever devices saved it."""
        stored_shapes = serialize_state(shapes)
        arrays = ocp.args.PyTreeRestore(
            stored_shapes,
            restore_args=ocp.checkpoint_utils.construct_restore_args(stored_shapes),
            partial_restore=True,
        )
        folder = self._folder / str(step)
        with _explained(f"The checkpoint {folder} could not be read", _redo(folder)):
            restored = self._manager.restore(
                step, args=ocp.args.Composite(arrays=arrays, history=ocp.args.JsonRestore())
            )
        return deserialize_state(restored["arrays"], shapes), restored["history"]["epochs"]

    def restore_into(self, model: nnx.Module, step: int) -> None:
        """The weights alone, on one device."""
        here = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        shapes = jax.tree.map(
            lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=here),
            {"weights": nnx.to_pure_dict(nnx.state(model))},
        )
        nnx.update(model, self.restore(step, shapes)[0]["weights"])

    def _seal(self) -> None:
        """Runs just before the commit, which on a disk renames the folder."""
        uncommitted = self._saving.with_name(f"{self._saving.name}.orbax-checkpoint-tmp")
        seal(uncommitted if uncommitted.exists() else self._saving, _CHANGING)

    def _while_saving(self) -> contextlib.AbstractContextManager[None]:
        return _explained(f"The checkpoint {self._saving} could not be saved", _CHECK_DISK)


def _check_latest_and_best(folder: Location) -> None:
    """Orbax buries damage under tracebacks, or passes over it and picks another best.

    Any other step may be one that a killed run was deleting.
    """

    def check(step: Location) -> None:
        require_whole(step, _redo(step))
        with _explained(f"{step / _METADATA} could not be read", _redo(step)):
            json.loads((step / _METADATA).read_bytes())

    numbered = (name for name in sizes_in(folder) if name.isdigit())
    if steps := [int(name) for name in numbered if (folder / name / _COMMITTED).exists()]:
        check(latest := folder / str(max(steps)))
        epochs = read_json(latest / "history" / "metadata")["epochs"]
        best = min([*epochs, {"step": max(steps), "validation_loss": None}], key=_rank)["step"]
        if best in steps:
            check(folder / str(best))


def _redo(step: Location) -> str:
    return f"Restore it, or delete {step} to go on from another checkpoint."


@contextlib.contextmanager
def _explained(failure: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax raises nothing narrower
        # Its other writes fail alike, and asyncio logs each whenever it is collected.
        logging.getLogger("asyncio").addFilter(_is_no_echo)
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        # TensorStore's message names the file, and then lists its own source lines.
        reason = str(cause).partition(" [source locations")[0].partition(" [tensorstore_spec")[0]
        raise CriticrError(f"{failure} ({reason}). {remedy}") from error


def _is_no_error(record: logging.LogRecord) -> bool:
    return record.levelno < logging.ERROR


def _is_no_echo(record: logging.LogRecord) -> bool:
    return "exception was never retrieved" not in record.getMessage()


def _rank(metrics: dict[str, Any]) -> Any:
    """Lowest is best. Among equal losses, or with none, the latest wins."""
    loss = metrics["validation_loss"]
    return math.inf if loss is None else loss, -metrics["step"]
