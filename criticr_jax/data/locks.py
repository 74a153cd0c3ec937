"""Keeps two jobs from writing one folder. The shards of one job may hold it together.

Each writer has a file of its own: locked on a disk, and rewritten every few seconds on an object
store, which has no locks.
"""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import Location
from criticr_jax.data.storage import remove, sizes_in

logger = logging.getLogger(__name__)

LOCK = ".lock"
SECONDS_BETWEEN_BEATS = 5.0
_BEATS_UNTIL_DEAD = 6
# A killed writer's lock is freed a moment after it dies.
_SECONDS_TO_FREE = 3


@contextlib.contextmanager
def hold(folder: Location, job: str, shard: int) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if another process has since taken the folder."""
    own = folder / f"{LOCK}-{job}-{shard}-{uuid.uuid4().hex}"

    def is_rival(name: str) -> bool:
        is_sibling = name.startswith(f"{LOCK}-{job}-") and name.split("-")[2] != str(shard)
        return name.startswith(f"{LOCK}-") and name != own.name and not is_sibling

    def rivals() -> list[Location]:
        return [folder / name for name in sizes_in(folder) if is_rival(name)]

    if isinstance(own, Path):
        with _lock(own, rivals):
            yield lambda: None
    else:
        with _lease(own) as require_held:
            _outwait(rivals())
            yield require_held


@contextlib.contextmanager
def _lock(own: Path, rivals: Callable[[], list[Location]]) -> Iterator[None]:
    own.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            # Writers come one at a time, so that none is seen before it has locked its file.
            with filelock.FileLock(own.with_name(LOCK), timeout=60):
                for rival in rivals():
                    with filelock.FileLock(str(rival), timeout=_SECONDS_TO_FREE):
                        remove(rival)
                stack.callback(remove, own)
                stack.enter_context(filelock.FileLock(own))
        except filelock.Timeout:
            raise _busy(own.parent) from None
        yield


@contextlib.contextmanager
def _lease(own: Location) -> Iterator[Callable[[], None]]:
    released, lost = threading.Event(), threading.Event()

    def beat() -> None:
        while not lost.is_set() and not released.wait(SECONDS_BETWEEN_BEATS):
            # A store that is out of reach fails the work itself, with a better message.
            with contextlib.suppress(Exception):
                if own.name in sizes_in(own.parent):
                    own.write_bytes(uuid.uuid4().bytes)
                else:
                    lost.set()

    def require_held() -> None:
        if lost.is_set():
            raise CriticrError(
                f"Another process took {own.parent} while this one was stalled. Let it finish."
            )

    own.write_bytes(uuid.uuid4().bytes)
    beating = threading.Thread(target=beat, daemon=True)
    beating.start()
    try:
        yield require_held
    finally:
        released.set()
        beating.join()
        with contextlib.suppress(Exception):
            remove(own)


def _outwait(rivals: list[Location]) -> None:
    """A lease that stops changing is a killed writer's. No two clocks need agree."""
    first_beats = {rival: beat for rival in rivals if (beat := _last_beat(rival))}
    deadline = time.monotonic() + _BEATS_UNTIL_DEAD * SECONDS_BETWEEN_BEATS
    if first_beats:
        logger.info("Checking that the last writer of %s has ended.", rivals[0].parent)
    while first_beats and time.monotonic() < deadline:
        time.sleep(SECONDS_BETWEEN_BEATS / 5)
        for rival, first in list(first_beats.items()):
            if (beat := _last_beat(rival)) is None:
                del first_beats[rival]
            elif beat != first:
                raise _busy(rival.parent)
    for rival in first_beats:
        remove(rival)


def _last_beat(lease: Location) -> bytes | None:
    try:
        return lease.read_bytes()
    except FileNotFoundError:
        return None


def _busy(folder: Location) -> CriticrError:
    return CriticrError(
        f"Another process is writing to {folder}. Wait for it, or choose another --out folder. "
        "Shards run together only with the same settings and the same N."
    )
