"""A fitted stopper, deciding for runs that are still in progress."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import Folder
from criticr_jax.data.retriever import LocalIndex, Retriever
from criticr_jax.models.settings import ComputeSettings, Kernels
from criticr_jax.stopping.features import FEATURES, PROBES
from criticr_jax.stopping.heads import Head
from criticr_jax.stopping.iterations import Iteration
from criticr_jax.stopping.relations import Target
from criticr_jax.stopping.rules import Rule, decide
from criticr_jax.stopping.serialization import deserialize_description
from criticr_jax.stopping.sources import Memory, Source
from criticr_jax.stopping.store import Store


@dataclasses.dataclass
class Watch:
    """One run so far."""

    memory: Memory = dataclasses.field(default_factory=Memory)
    rows: list[list[float]] = dataclasses.field(default_factory=list)


class Decision(NamedTuple):
    answer_from: int | None
    tokens: int
    retrievals: int


@dataclasses.dataclass(frozen=True)
class FittedStopper:
    rule: Rule
    heads: Mapping[Target, Head]
    sources: Mapping[str, Source]

    @classmethod
    def open(cls, folder: Folder, retriever: Retriever, kernels: Kernels = "auto") -> Self | None:
        """Returns None for a stopper with no rule. Its models keep the precision of its fit."""
        assert folder.result is not None
        described = deserialize_description(folder.result["stopper"])
        if described.rule is None:
            return None
        if described.needs_local_index and not isinstance(retriever, LocalIndex):
            raise CriticrError(
                f"{folder.path} reads an index's vectors and words, which this retriever does not "
                "give. Use the index's folder, or fit the stopper with this retriever's URL."
            )
        precision = folder.inputs["predictors"]["precision"]
        store = Store(folder.path, ComputeSettings(precision=precision, kernels=kernels))
        sources = {
            name: store.open_source(name, retriever, terms=described.needs_local_index)
            for name in described.sources
        }
        return cls(described.rule, store.read_heads(described.rule.reads), sources)

    @property
    def reads_probes(self) -> bool:
        return PROBES in self.sources

    def __call__(self, latest: Sequence[tuple[Iteration, Watch]]) -> list[Decision]:
        """For the latest iteration of each run. It must have seen each earlier one."""
        seen = [(iteration, watch.memory) for iteration, watch in latest]
        by_source, decisions = [source(seen) for source in self.sources.values()], []
        for (_, watch), *measured in zip(latest, *by_source, strict=True):
            values = {name: value for one in measured for name, value in one.values.items()}
            watch.rows.append([values.get(name, np.nan) for name in FEATURES])
            rows, numbers = np.array(watch.rows), np.arange(len(watch.rows)) + 1
            predicted = {target: head(rows, numbers)[None] for target, head in self.heads.items()}
            _, (answer_from,) = decide(self.rule, predicted, numbers[None] == len(numbers))
            spent = sum(one.tokens for one in measured), sum(one.retrievals for one in measured)
            decisions.append(Decision(int(answer_from) or None, *spent))
        return decisions
