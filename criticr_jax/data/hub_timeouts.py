"""Keeps the Hugging Face client's timeouts within the range that it can use."""

import math
import os

from criticr_jax.data.errors import CriticrError

MAX_TIMEOUT_SECONDS = 24 * 60 * 60
"""httpcore2 passes a timeout to poll(2), which overflows above 2**31 milliseconds."""
_DEFAULT_TIMEOUT_SECONDS = 10
_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")


def limit_hub_timeouts() -> None:
    """Rewrites each `HF_HUB_*_TIMEOUT` that is set as whole seconds, of at most one day.

    Call it before importing a library that downloads from the hub. It changes the environment,
    which child processes such as vLLM's engines inherit.

    Raises:
        CriticrError: A variable is not a number.
    """
    timeouts = {name: _read_timeout(name) for name in _VARIABLES if name in os.environ}
    os.environ.update({name: str(seconds) for name, seconds in timeouts.items()})
    # The client parses the variables on import, which the caller's program may have done already.
    from huggingface_hub import constants

    for name, seconds in timeouts.items():
        setattr(constants, name, seconds)


def _read_timeout(name: str) -> int:
    text = os.environ[name].strip()
    try:
        seconds = float(text or 0)
    except ValueError:
        raise CriticrError(f"{name} must be a number of seconds, got {text!r}.") from None
    # The client also reads 0 as its default.
    return math.ceil(min(seconds, MAX_TIMEOUT_SECONDS)) if seconds > 0 else _DEFAULT_TIMEOUT_SECONDS
