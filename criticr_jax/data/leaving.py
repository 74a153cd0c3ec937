"""How joined processes end a command: all together, and with the same error or signal.

Left to JAX, the others would wait for a failed process for minutes, and then abort.
"""

import atexit
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.hosts import Hosts, PeerError
from criticr_jax.data.termination import TERMINATED, on_sigterm

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 1
_SECONDS_TO_NOTICE = 5
_MILLISECONDS_TO_MEET = 15_000


@contextlib.contextmanager
def leaving_together(hosts: Hosts) -> Iterator[None]:
    left, leaving = threading.Event(), threading.Lock()
    watcher = threading.Thread(target=_watch, args=(hosts, left, leaving), daemon=True)
    watcher.start()
    try:
        with on_sigterm(lambda: sys.exit(TERMINATED)):
            yield
            hosts.gather()
    except BaseException as error:
        with leaving:
            left.set()
        if not _meet(hosts, error):
            atexit.register(_exit_now, error)
            if isinstance(error, RuntimeError):
                raise CriticrError(
                    f"This process lost touch with the others ({error}). "
                    "Finished work is saved: repeat the command to resume."
                ) from error
        raise
    finally:
        left.set()
        watcher.join()


def _watch(hosts: Hosts, left: threading.Event, leaving: threading.Lock) -> None:
    """Ends this process if another has failed while it is too busy to notice."""
    failure = None
    with contextlib.suppress(RuntimeError):
        while not failure and not left.wait(_SECONDS_BETWEEN_LOOKS):
            failure = hosts.reported_failure()
    if failure is None or left.wait(_SECONDS_TO_NOTICE):
        return
    with leaving:
        if left.is_set():
            return
        logger.error("%s", failure if isinstance(failure, Exception) else "A process was stopped.")
        if _meet(hosts, failure):
            sys.modules["jax"].distributed.shutdown()
        _exit_now(failure)


def _meet(hosts: Hosts, error: BaseException) -> bool:
    """Whether all processes came, and so can part in order."""
    try:
        if not isinstance(error, PeerError):
            hosts.report_failure(error)
        hosts.store.wait_at_barrier(f"{hosts.prefix}/failed", _MILLISECONDS_TO_MEET)
    except RuntimeError:
        return False
    return True


def _exit_now(error: BaseException) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(2 if isinstance(error, Exception) else TERMINATED)
