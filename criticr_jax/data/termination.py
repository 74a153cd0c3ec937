"""SIGTERM, which a scheduler sends a little before it takes a machine away."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

TERMINATED = 128 + signal.SIGTERM


@contextlib.contextmanager
def on_sigterm(handle: Callable[[], object]) -> Iterator[None]:
    """Only the main thread can handle a signal; elsewhere SIGTERM keeps its meaning."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: handle())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
