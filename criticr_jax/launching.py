"""Gives each stage of a run its devices, and its place among the hosts."""

import dataclasses
import os
import socket
from typing import Any

from criticr_jax.agent.settings import AgentSettings
from criticr_jax.configs import RunConfig
from criticr_jax.data.cluster import own_gpu
from criticr_jax.data.hosts import Hosts
from criticr_jax.data.settings import Settings
from criticr_jax.stages import run_stage

_BIND_ADDRESS = "JAX_COORDINATOR_BIND_ADDRESS"


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Every host makes the same calls, and each returns when all hosts have finished it."""

    config: RunConfig
    hosts: Hosts

    def compute(self, command: str, kind: type[Settings], /, **settings: Any) -> list[Any]:
        """Runs a command on all hosts' devices together, and gives each host's result."""
        config, hosts = self.config, self.hosts
        # The stages' processes meet on a port of their own.
        host, port = hosts.coordinator.rpartition(":")[0], hosts.on_leader(_free_port)
        stage = kind.taken_from(
            config,
            coordinator=f"{host}:{port}" if hosts.count > 1 else None,
            process_count=hosts.count,
            process_index=hosts.index,
            **settings,
        )
        environment = self._for_training()
        if bound := os.environ.get(_BIND_ADDRESS):
            environment[_BIND_ADDRESS] = f"{bound.rpartition(':')[0]}:{port}"
        return hosts.gather(run_stage(command, stage, environment))

    def drive(self, command: str, stage: AgentSettings) -> None:
        """Each host runs it by itself."""
        devices = self.config.driver_devices
        environment = _seeing(own_gpu() if devices is None else devices)
        run_stage(command, stage, environment, self.config.driver_python)
        self.hosts.gather()

    def on_one_host(self, command: str, stage: Settings) -> Any:
        return self.hosts.on_leader(lambda: self.here(command, stage))

    def here(self, command: str, stage: Settings) -> Any:
        """The one call that a host may make by itself."""
        return run_stage(command, stage, self._for_training())

    def on_one_cpu(self, command: str, stage: Settings) -> None:
        """For a stage too light to be worth starting the accelerators."""
        self.hosts.on_leader(lambda: run_stage(command, stage, {"JAX_PLATFORMS": "cpu"}))

    def _for_training(self) -> dict[str, str]:
        environment = _seeing(self.config.train_devices)
        served = self.config.reasoner_url or self.config.critic_url
        memory = {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE"}
        if served and not memory & os.environ.keys():
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        return environment


def _seeing(devices: str | None) -> dict[str, str]:
    return {} if devices is None else {"CUDA_VISIBLE_DEVICES": devices}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
