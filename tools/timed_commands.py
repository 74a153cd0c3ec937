"""Runs `criticr` as a user does, in a process of its own, and measures it."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

# A child's peak starts at its parent's size, so a small process stands between.
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def run(*arguments: object) -> tuple[Any, float, int]:
    """The command's result, seconds and peak resident bytes."""
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _MEASURE, *_command(arguments)])
    result, peak = output.splitlines()
    return json.loads(result), time.perf_counter() - started, int(peak) * 1024


def interrupt(is_far_enough: Callable[[], bool], *arguments: object) -> float:
    """Stops the command with SIGTERM, and gives the seconds that it took to get that far."""
    started = time.perf_counter()
    with subprocess.Popen(_command(arguments), stdout=subprocess.DEVNULL) as child:
        while not is_far_enough():
            if child.poll() is not None:
                raise SystemExit(f"criticr {arguments[0]} ended before it could be interrupted.")
            time.sleep(0.05)
        seconds = time.perf_counter() - started
        child.terminate()
    return seconds


def print_figures(**figures: object) -> None:
    rounded = {name: round(x, 3) if isinstance(x, float) else x for name, x in figures.items()}
    print(json.dumps(rounded), flush=True)


def _command(arguments: tuple[object, ...]) -> list[str]:
    return [sys.executable, "-m", "criticr_jax", *map(str, arguments), "--json"]
