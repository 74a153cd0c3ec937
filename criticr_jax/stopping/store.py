"""What a stopper's folder holds, and the feature sources that it opens."""

import dataclasses
import zipfile
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pydantic_core

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import read_json, write_json
from criticr_jax.data.locations import Location
from criticr_jax.data.retriever import Retriever
from criticr_jax.data.storage import open_file, write_atomically
from criticr_jax.models.settings import ComputeSettings
from criticr_jax.stopping import serialization, sources
from criticr_jax.stopping.features import LISTS, PROBES, RECORD, SIMILARITY
from criticr_jax.stopping.heads import Head
from criticr_jax.stopping.relations import RELATIONS, Target

if TYPE_CHECKING:
    from criticr_jax.data.words import TermCounts

FEATURES_FOLDER, MODELS_FOLDER, TERMS = "features", "models", "terms.json"
_HEADS = "heads.json"


@dataclasses.dataclass(frozen=True)
class Store:
    folder: Location
    compute_settings: ComputeSettings

    def model(self, source: str) -> Location:
        return self.folder / MODELS_FOLDER / source

    def training(self, source: str) -> Location:
        return self.folder / "training" / source

    def open_source(self, name: str, retriever: Retriever | None, *, terms: bool) -> sources.Source:
        """Imports JAX only for a rule that needs it, since a driver may run without."""
        if name in RELATIONS or name == SIMILARITY:
            from criticr_jax.stopping.model_sources import RegressorSource, SimilaritySource

            if not (model := self.model(name)).is_dir():
                raise CriticrError(f"{model} is missing. Restore it, or fit the stopper again.")
            if name == SIMILARITY:
                return SimilaritySource(str(model), self.compute_settings)
            return RegressorSource(RELATIONS[name], str(model), self.compute_settings)
        if name == LISTS:
            from criticr_jax.stopping.list_source import ListSource

            assert retriever is not None
            counts = self._read(TERMS, serialization.deserialize_term_counts) if terms else None
            return ListSource(retriever, counts)
        return {PROBES: sources.probe_source, RECORD: sources.record_source}[name]

    def write_terms(self, terms: "TermCounts") -> None:
        write_json(self.folder / TERMS, serialization.serialize_term_counts(terms))

    def write_heads(self, heads: Mapping[Target, Head]) -> None:
        records = {target: serialization.serialize_head(head) for target, head in heads.items()}
        with write_atomically(self.folder / _HEADS) as stream:
            stream.write(pydantic_core.to_json(records))

    def read_heads(self, targets: Iterable[Target]) -> dict[Target, Head]:
        def deserialize_heads(records: Any) -> dict[Target, Head]:
            return {target: serialization.deserialize_head(records[target]) for target in records}

        heads = self._read(_HEADS, deserialize_heads)
        if heads.keys() != set(targets):
            raise self._damaged(_HEADS)
        return heads

    def has_features(self, source: str) -> bool:
        return self._features(source).is_file()

    def write_features(self, source: str, arrays: Mapping[str, Any]) -> None:
        with write_atomically(self._features(source)) as stream:
            np.savez(stream, allow_pickle=False, **arrays)

    def read_features(self, source: str) -> dict[str, np.ndarray]:
        try:
            with open_file(self._features(source)) as stream:
                return dict(np.load(stream))
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise CriticrError(
                f"{self._features(source)} is damaged ({error}). Delete it, and repeat the command."
            ) from None

    def _features(self, source: str) -> Location:
        return self.folder / FEATURES_FOLDER / f"{source}.npz"

    def _read[Stored](self, name: str, deserialize: Callable[[Any], Stored]) -> Stored:
        record = read_json(self.folder / name)
        try:
            return deserialize(record)
        except (LookupError, TypeError, ValueError):
            raise self._damaged(name) from None

    def _damaged(self, name: str) -> CriticrError:
        return CriticrError(f"{self.folder / name} is damaged. Restore the file.")
