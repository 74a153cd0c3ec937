"""What the rows of one benchmark run share: the device, models, scratch files and failures."""

import argparse
import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import contenders
import hardware
import processes
import workloads


class Workspace:
    """Does each piece of set-up on first use, once, and never during a timed section."""

    def __init__(self, directory: Path, peer_timeout: float | None = None) -> None:
        self._directory, self._peer_timeout = directory, peer_timeout
        self._paths: dict[tuple, Path] = {}
        self.failures: list[str] = []

    @functools.cached_property
    def device(self) -> hardware.Device:
        """The device that JAX uses by default."""
        return processes.run_in_child(hardware.describe_device)

    @functools.cached_property
    def _start_method(self) -> str:
        return processes.start_fork_server()

    def run_torch(self, function: Callable, *arguments: Any) -> Any:
        """Runs `function` in a child process that has already imported PyTorch."""
        return processes.run_in_child(
            function,
            *arguments,
            start_method=self._start_method,
            timeout=self._peer_timeout,
        )

    def get_path(self, name: str, *key: Hashable) -> Path:
        """Returns the same path for the same arguments. The first caller writes the file."""
        unused_path = self._directory / f"{len(self._paths)}-{name}"
        return self._paths.setdefault((name, *key), unused_path)

    def get_vectors_path(self, model: str, count: int, options: argparse.Namespace) -> Path:
        """Returns the path of our vectors of `count` passages, which encode and search share."""
        key = model, count, options.lengths, options.corpus, options.kernels
        return self.get_path("vectors.npy", *key)

    def get_model(self, options: argparse.Namespace) -> str:
        """Returns --model, or the directory of a random model of --size."""
        if options.model:
            return options.model
        size = workloads.chosen_size(options, self.device.is_accelerator)
        if not (directory := self.get_path("model", size)).exists():
            staging_directory = Path(tempfile.mkdtemp(dir=self._directory))
            self.run_torch(workloads.write_random_model, staging_directory, size)
            staging_directory.rename(directory)
        return str(directory)

    @contextlib.contextmanager
    def report_failure(self, name: str) -> Iterator[None]:
        """Records a failed child process or a mismatch, and lets the run continue."""
        try:
            yield
        except (processes.ChildError, contenders.MismatchError) as error:
            self.failures.append(f"{name} failed: {error}")
            print(self.failures[-1], file=sys.stderr, flush=True)
