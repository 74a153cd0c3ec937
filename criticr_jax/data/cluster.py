"""Joins the processes of a pod through `jax.distributed`, without starting a JAX backend."""

import contextlib
import importlib.util
import itertools
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.hosts import ALONE, Hosts
from criticr_jax.data.leaving import leaving_together
from criticr_jax.data.settings import ClusterSettings

logger = logging.getLogger(__name__)

_commands = itertools.count()


@contextlib.contextmanager
def join_hosts(settings: ClusterSettings | None) -> Iterator[Hosts]:
    """All processes leave together, and one's error is raised in all.

    With no settings, it uses the processes that this program has already joined, if any.
    """
    if settings is not None and not _has_joined() and (options := _find_cluster(settings)):
        _initialize(options)
    if not _has_joined():
        keep_off_pod()
        yield ALONE
        return
    from jax._src.distributed import global_state

    hosts = Hosts(
        index=global_state.process_id,
        count=global_state.num_processes,
        coordinator=global_state.coordinator_address or "",
        store=global_state.client,
        prefix=f"criticr/{next(_commands)}",
    )
    with leaving_together(hosts):
        yield hosts


def keep_off_pod() -> None:
    """One host of a TPU pod cannot start its chips alone, so a lone process uses the CPU."""
    if not _has_joined() and on_tpu_pod():
        use_cpu()


def use_cpu() -> None:
    """Call it before JAX starts. The user's own choice wins."""
    import jax

    # On a TPU VM, importing JAX sets the second of these.
    unset = jax.config.values["jax_platforms"] in (None, "", "tpu,cpu")
    if unset and not os.environ.get("JAX_PLATFORMS"):
        # Not through the environment, which vLLM's workers would inherit.
        jax.config.update("jax_platforms", "cpu")


def own_gpu() -> str | None:
    """As CUDA_VISIBLE_DEVICES, for a SLURM task that shares its node. JAX picks the same."""
    if not _shares_slurm_node():
        return None
    number, visible = int(os.environ["SLURM_LOCALID"]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return str(number) if visible is None else ",".join(visible.split(",")[number : number + 1])


def on_tpu_pod() -> bool:
    if importlib.util.find_spec("libtpu") is None:
        return False
    from jax._src import clusters

    kinds = clusters.GkeTpuCluster, clusters.GceTpuCluster
    return any(kind.is_env_present() and kind.get_process_count() > 1 for kind in kinds)


def _has_joined() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _slurm_tasks() -> int:
    # Only srun sets this. sbatch also sets SLURM_NTASKS for a script that runs once.
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def _shares_slurm_node() -> bool:
    return _slurm_tasks() > int(os.environ.get("SLURM_STEP_NUM_NODES", 1))


def _find_cluster(settings: ClusterSettings) -> dict[str, Any]:
    """Arguments for `jax.distributed.initialize`; none for a process that works alone."""
    if settings.process_count == 1:
        return {}
    options: dict[str, Any] = {}
    if _slurm_tasks() > 1:
        options["cluster_detection_method"] = "slurm"
        if not _shares_slurm_node() and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
            # JAX would give each task one GPU, and leave the node's others idle.
            options["local_device_ids"] = []
    if settings.coordinator is None:
        return options or ({"cluster_detection_method": None} if on_tpu_pod() else {})
    if settings.coordinator.startswith(("127.0.0.1:", "localhost:")):
        options["coordinator_bind_address"] = settings.coordinator
    return {
        "coordinator_address": settings.coordinator,
        "num_processes": settings.process_count,
        "process_id": settings.process_index,
        "cluster_detection_method": "deactivate",
        **options,
    }


def _initialize(options: dict[str, Any]) -> None:
    import jax

    # That service swallows SIGTERM, even in stages that should simply end.
    jax.config.update("jax_enable_preemption_service", False)
    logger.info("Waiting for the other processes. To work alone, give --process-count 1.")
    try:
        jax.distributed.initialize(**options)
    except (RuntimeError, ValueError) as error:
        raise CriticrError(
            f"The processes could not be joined ({error}). Start the same command on every host, "
            "before anything else in the program uses JAX."
        ) from error
