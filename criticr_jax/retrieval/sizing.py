"""The kind, memory and disk of an index, known from its shape before any vector exists."""

import dataclasses

from criticr_jax.models.machine import GIB, Machine
from criticr_jax.retrieval.scann_parts import SCANN_MISSING, TRAINING_ROWS, scann_is_installed
from criticr_jax.retrieval.settings import IndexSettings

FEW_ROWS = 200_000
FEWEST_SCANN_ROWS = 2000
"""Partitions cannot be trained on fewer, and exact search is instant there."""

_FEWEST_PRUNED_ROWS = 16_384
_EXACT = "--kind exact, which streams vectors from disk"
# Measured: building holds this many float32 copies of a part's vectors, and of those it trains on.
_COPIES, _COPIES_OF_SAMPLE = 3.0, 2.8


@dataclasses.dataclass(frozen=True)
class IndexSize:
    rows: int
    dimensions: int
    settings: IndexSettings

    @property
    def storage(self) -> str:
        automatic = "float32" if self.rows <= FEW_ROWS else "float16"
        return automatic if self.settings.storage == "auto" else self.settings.storage

    @property
    def vector_bytes(self) -> int:
        return self.rows * self.dimensions * (2 if self.storage == "float16" else 4)

    @property
    def scann_parts(self) -> int:
        most, budget = max(1, self.rows // FEWEST_SCANN_ROWS), self.settings.scann_memory_gib * GIB
        return next((n for n in range(1, most) if self._build_memory(n) <= budget), most)

    @property
    def scann_build_memory(self) -> int:
        return self._build_memory(self.scann_parts)

    @property
    def scann_search_memory(self) -> int:
        """Each vector, and in each of its two leaves a row number and 2 bits a dimension."""
        return self.vector_bytes + 2 * self.rows * (self.dimensions // 4 + 8)

    @property
    def scann_disk(self) -> int:
        return self.vector_bytes + self.rows * (self.dimensions + 8)

    def choose_kind(self, machine: Machine) -> str:
        """For the machine that will search."""
        kind = self.settings.kind
        if kind == "exact" or self.rows < FEWEST_SCANN_ROWS:
            return "exact"
        on_accelerators = machine.platform != "cpu" and fits_on_devices(self.vector_bytes, machine)
        if kind == "auto" and (self.rows <= FEW_ROWS or on_accelerators):
            return "exact"
        return "exact" if kind == "auto" and self.obstacle_to_scann(machine) else "scann"

    def _build_memory(self, parts: int) -> int:
        rows = self.rows / parts
        held = _COPIES * rows + _COPIES_OF_SAMPLE * min(rows, TRAINING_ROWS)
        return int(held * self.dimensions * 4)

    def obstacle_to_scann(self, machine: Machine) -> str | None:
        if not scann_is_installed():
            return f"{SCANN_MISSING} Elsewhere, use {_EXACT}."
        for job, needed, remedy in (
            ("build a part", self.scann_build_memory, "Lower --scann-memory-gib"),
            ("search", self.scann_search_memory, "Use a larger machine"),
        ):
            if needed > machine.host_memory:
                return (
                    f"ScaNN needs about {needed / GIB:.1f} GiB to {job}, and "
                    f"{machine.host_memory / GIB:.1f} are free. {remedy}, or use {_EXACT}."
                )
        return None


def searching_machine(machine: Machine, *, on_cpu: bool) -> Machine:
    """One host searches, which on a TPU pod cannot use its chips."""
    if on_cpu or (machine.platform == "tpu" and machine.hosts > 1):
        return dataclasses.replace(machine, platform="cpu", devices_per_host=1)
    return machine


def fits_on_devices(vector_bytes: int, machine: Machine) -> bool:
    """On this host's devices, leaving room for the encoder and for the scores."""
    if machine.platform == "cpu":
        return vector_bytes < 0.5 * machine.host_memory
    return vector_bytes < machine.devices_per_host * (0.9 * machine.device_memory - 2 * GIB)


def sketch_width(dimensions: int) -> int:
    return max(2, dimensions // 2)


def sketch_bytes(rows: int, dimensions: int, vector_bytes: int, machine: Machine) -> int:
    """What exact search holds in order to prune; 0 where it only scans."""
    size = 4 * rows * sketch_width(dimensions)
    worthwhile = machine.platform == "cpu" and rows >= _FEWEST_PRUNED_ROWS
    return size if worthwhile and fits_on_devices(vector_bytes + size, machine) else 0
