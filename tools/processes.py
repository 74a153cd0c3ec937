"""Runs a function in a child process, which has the whole device and its own peak memory."""

import multiprocessing
import os
import sys
import traceback
import unittest.mock
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

_PRELOADED_MODULES = [
    "torch",
    "torch._dynamo",
    "datasets",
    "sentence_transformers",
    "transformers.models.bert.modeling_bert",
]


class ChildError(Exception):
    """A child process raised an exception, exited without a result, or timed out."""


def run_in_child(
    function: Callable, *arguments: Any, start_method: str = "spawn", timeout: float | None = None
) -> Any:
    """Returns `function(*arguments)` after the child has exited, so that no two ever overlap."""
    context = multiprocessing.get_context(start_method)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_result, args=(sender, function, arguments))
    with receiver:
        with sender:
            child.start()
        try:
            if not receiver.poll(timeout):
                raise ChildError(f"no result within the timeout of {timeout:g} s")
            result, error = receiver.recv()
        except EOFError:
            child.join()
            raise ChildError(f"the process exited with status {child.exitcode}") from None
        except BaseException:
            child.kill()
            raise
        finally:
            child.join()
    if error:
        raise ChildError(error)
    return result


def start_fork_server() -> str:
    """Imports PyTorch's libraries once for all peers, and returns the start method to use."""
    multiprocessing.set_forkserver_preload(_PRELOADED_MODULES)
    # A forked child cannot use CUDA if its parent initialized it. With this variable, a library
    # that calls torch.cuda.is_available() on import does not initialize it.
    with unittest.mock.patch.dict(os.environ, {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
        try:
            run_in_child(_check_cuda, start_method="forkserver")
        except (ChildError, EOFError, OSError) as error:
            print(f"The fork server failed ({error}). Peers will be spawned.", file=sys.stderr)
            return "spawn"
    return "forkserver"


def _check_cuda() -> None:
    import torch

    if torch.cuda.is_available():
        torch.ones(1, device="cuda").item()


def _send_result(sender: Connection, function: Callable, arguments: tuple) -> None:
    # Libraries print to standard output, which holds the benchmark's results.
    os.dup2(2, 1)
    # A data loader's workers would otherwise hold the pipe open after this process has crashed.
    os.register_at_fork(after_in_child=sender.close)
    try:
        sender.send((function(*arguments), None))
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        sender.send((None, f"{type(error).__name__}: {first_line}"))
