"""Keeps Python's cycle collector from slowing a process that is ours alone."""

import atexit
import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000


def collect_seldom() -> None:
    """Walking JAX's modules again and again takes a fifth of a short command."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    # The system frees everything a moment later anyway.
    atexit.register(gc.freeze)
