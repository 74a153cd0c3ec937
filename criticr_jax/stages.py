"""Runs a stage in a process of its own, so that vLLM and JAX never hold a device together."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import OtherInputsError
from criticr_jax.data.settings import Settings
from criticr_jax.data.termination import TERMINATED, on_sigterm
from criticr_jax.garbage import collect_seldom

CHECK_AGENT, LOOK_UP, SELECT, CONFIRM = "check", "look-up", "select", "confirm"
_RESUME = "Finished work is saved: repeat the command to resume."


def run_stage(
    command: str, config: Settings, environment: Mapping[str, str], python: Path | None = None
) -> Any:
    """Returns the command's result. `environment` is added to this process's own."""
    signalled = threading.Event()
    with tempfile.TemporaryFile() as outcomes:
        # -P keeps modules in the working folder from replacing ours.
        arguments = [python or sys.executable, "-P", "-m", __name__, command]
        # The child lives only while its standard input is open; its output joins our log.
        with subprocess.Popen(
            [*arguments, str(outcomes.fileno())],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=2,
            env={**os.environ, **environment},
            pass_fds=[outcomes.fileno()],
        ) as child:

            def pass_on() -> None:
                signalled.set()
                child.terminate()

            assert child.stdin is not None
            with on_sigterm(pass_on):
                with contextlib.suppress(BrokenPipeError):
                    child.stdin.write(config.model_dump_json().encode() + b"\n")
                status = child.wait()
        outcomes.seek(0)
        outcome = json.loads(outcomes.read() or "{}")
    if "error" in outcome:
        raise (OtherInputsError if outcome["other_inputs"] else CriticrError)(outcome["error"])
    if signalled.is_set() or status in (TERMINATED, -signal.SIGTERM):
        raise SystemExit(TERMINATED)
    if status == -signal.SIGKILL:
        raise CriticrError(f"The {command} stage was killed, perhaps for lack of memory. {_RESUME}")
    if status:
        hint = f" Check that criticr_jax is installed for {python}." if python else ""
        raise CriticrError(
            f"The {command} stage ended with status {status}; its error is above.{hint} {_RESUME}"
        )
    return outcome["result"]


def _exit_with_parent() -> None:
    """An orphan would keep its device and its folder's lock."""
    os.read(0, 1)
    for descendant in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    os._exit(1)


def _work(command: str, outcomes_descriptor: str) -> None:
    from criticr_jax.commands import COMMANDS
    from criticr_jax.terminal import explain, start_logging

    collect_seldom()
    settings = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    start_logging()
    outcome: dict[str, Any] = {"result": None}
    try:
        if command == CHECK_AGENT:
            from criticr_jax.agent.assembly import check_agent
            from criticr_jax.agent.settings import AgentSettings
            from criticr_jax.driving import run_to_completion

            run_to_completion(check_agent(AgentSettings(**settings)))
        elif command == LOOK_UP:
            from criticr_jax.looking_up import look_up

            look_up(**settings)
        elif command in (SELECT, CONFIRM):
            from criticr_jax import validating

            outcome["result"] = getattr(validating, command)(**settings)
        else:
            outcome["result"] = COMMANDS[command].function(**settings)
    except (CriticrError, OSError) as error:
        outcome = {"error": explain(error), "other_inputs": isinstance(error, OtherInputsError)}
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    os.write(int(outcomes_descriptor), json.dumps(outcome).encode())


if __name__ == "__main__":
    _work(*sys.argv[1:])
