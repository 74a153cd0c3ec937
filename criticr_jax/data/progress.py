"""Progress on standard error: a bar on a terminal, and occasional lines in a log file."""

import contextlib
import datetime
import logging
import time
from collections.abc import Iterator
from typing import Protocol

import rich.console
import rich.progress

logger = logging.getLogger(__name__)
console = rich.console.Console(stderr=True)

_SECONDS_BETWEEN_LINES = 30


class Advance(Protocol):
    def __call__(self, count: int = 1, note: str = "") -> None: ...


@contextlib.contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Advance]:
    bar = rich.progress.Progress(
        "{task.description}",
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
        "{task.fields[note]}",
        console=console,
        disable=not console.is_terminal,
        redirect_stdout=False,
    )
    task = bar.add_task(label, total=total, completed=done, note="")
    began = last_line = time.monotonic()
    done_before = done

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal done, last_line
        done += count
        bar.update(task, completed=done, note=note)
        if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line, left = time.monotonic(), ""
            if done > done_before:
                seconds = (last_line - began) * (total - done) / (done - done_before)
                left = f", {datetime.timedelta(seconds=round(seconds))} left"
            logger.info("%s: %d of %d%s. %s", label, done, total, left, note)

    with contextlib.nullcontext() if bar.disable else bar:
        yield advance
