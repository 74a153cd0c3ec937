"""The devices and memory that work is sized for."""

import contextlib
import dataclasses
from pathlib import Path

import psutil

from criticr_jax.data.hosts import ALONE, Hosts

GIB = 2**30
_OWN_GROUPS, _ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The limit, and the use that cannot be reclaimed, in versions 2 and 1.
_MEMORY_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    platform: str
    hosts: int
    devices_per_host: int
    device_memory: int
    """Bytes that JAX may still take on one device. A CPU's devices share the host's."""
    host_memory: int
    """Bytes free on one host."""

    @property
    def devices(self) -> int:
        return self.hosts * self.devices_per_host


def find_machine(hosts: Hosts = ALONE) -> Machine:
    """Starts JAX. Memory is the least of any host, so that all of them decide alike."""
    import jax

    devices, host_memory = jax.local_devices(), free_host_memory()
    statistics = [device.memory_stats() for device in devices if device.platform != "cpu"]
    free = [s["bytes_limit"] - s["bytes_in_use"] for s in statistics]
    own = len(devices), min(free, default=host_memory // len(devices)), host_memory
    count, device_memory, host_memory = map(min, zip(*hosts.gather(own), strict=True))
    return Machine(
        platform=jax.default_backend(),
        hosts=hosts.count,
        devices_per_host=count,
        device_memory=device_memory,
        host_memory=host_memory,
    )


def free_host_memory() -> int:
    """Within the limits of this process's control groups, as containers and SLURM set them."""
    groups = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    free = [psutil.virtual_memory().available]
    for _, controller, own in (line.split(":", 2) for line in groups):
        if controller not in _MEMORY_FILES:
            continue
        limit_file, held = _MEMORY_FILES[controller]
        for group in (path := Path(own.lstrip("/")), *path.parents):
            folder = _ALL_GROUPS / controller / group
            with contextlib.suppress(OSError, ValueError, KeyError):
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                free.append(int((folder / limit_file).read_text()) - int(used[held]))
    return min(free)
