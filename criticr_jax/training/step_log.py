"""Reads each step's metrics a little late, so that the device never waits for the host."""

import collections
import contextlib
import io
import math
import time
from collections.abc import Iterator

import jax
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from criticr_jax.data.appending import Append, open_log
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import Location
from criticr_jax.data.progress import Advance, progress

# Queueing a step behind a longer one than this gains nothing, and would delay a save on SIGTERM.
_LONG_STEP_SECONDS = 2.0


class StepLog:
    """Draws the progress bar and the curves, and stops a run that is no longer finite."""

    def __init__(self, curves: Append, advance: Advance) -> None:
        self._curves, self._advance = curves, advance
        self._unread: collections.deque[tuple[int, dict[str, jax.Array]]] = collections.deque()
        self._last_read, self._step_seconds = time.monotonic(), 0.0

    def add(self, step: int, metrics: dict[str, jax.Array]) -> None:
        self._unread.append((step, metrics))
        while len(self._unread) > (self._step_seconds < _LONG_STEP_SECONDS):
            self._read_oldest()

    def add_validation(self, step: int, loss: float | None) -> None:
        if loss is not None:
            self._write("validation/loss", loss, step)

    def flush(self) -> None:
        while self._unread:
            self._read_oldest()

    def _read_oldest(self) -> None:
        step, metrics = self._unread.popleft()
        values, now = jax.device_get(metrics), time.monotonic()
        self._last_read, self._step_seconds = now, now - self._last_read
        for name, value in values.items():
            self._write(f"train/{name}", float(value), step)
        self._advance(note=f"loss {values['loss']:.3f}")

    def _write(self, name: str, value: float, step: int) -> None:
        if not math.isfinite(value):
            raise CriticrError(
                f"Training stopped at step {step}: {name} is {value}. That step was not saved. "
                "Lower --learning-rate or use --precision float32, with a new --out folder."
            )
        summary = Summary(value=[Summary.Value(tag=name, simple_value=value)])
        self._curves(_record(step=step, summary=summary))


@contextlib.contextmanager
def open_step_log(folder: Location | None, steps_done: int, steps: int) -> Iterator[StepLog]:
    """With no folder, it writes no curves."""
    log: contextlib.AbstractContextManager[Append] = contextlib.nullcontext(lambda _: None)
    if folder is not None:
        log = open_log(folder / f"events.out.tfevents.{time.time_ns()}.criticr")
    with log as curves, progress("Training", steps, steps_done) as advance:
        # This hides the steps that a killed run logged after its last checkpoint.
        start = _record(step=steps_done + 1, session_log=SessionLog(status=SessionLog.START))
        curves(_record(file_version="brain.Event:2") + start)
        yield StepLog(curves, advance)


def _record(**fields: object) -> bytes:
    event = Event(wall_time=time.time(), **fields)
    RecordWriter(framed := io.BytesIO()).write(event.SerializeToString())
    return framed.getvalue()
