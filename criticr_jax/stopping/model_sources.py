"""The features that an encoder gives."""

import itertools

import numpy as np

from criticr_jax.models.embedder import Embedder
from criticr_jax.models.inference import Runner
from criticr_jax.models.regressor import Regressor
from criticr_jax.models.settings import ComputeSettings, ModelSettings
from criticr_jax.stopping.relations import Relation
from criticr_jax.stopping.sources import Measured, Seen


class SimilaritySource:
    def __init__(self, model_directory: str, compute_settings: ComputeSettings) -> None:
        self._embedder = Embedder(ModelSettings.taken_from(compute_settings, model=model_directory))

    def __call__(self, seen: Seen) -> list[Measured]:
        own_texts = [
            [at.thought, at.query, *[at.question, at.opening_thought] * (at.number == 1)]
            for at, _ in seen
        ]
        distinct = list(dict.fromkeys(itertools.chain(*own_texts)))
        tokens = self._embedder.tokenize(distinct, "passage")
        vectors = self._embedder.embed_tokens(tokens)
        units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        row_of, found = {text: row for row, text in enumerate(distinct)}, []
        for (_, memory), texts in zip(seen, own_texts, strict=True):
            rows = [row_of[text] for text in texts]
            thought, query, *opening = units[rows]
            if opening:
                memory.question_vector, memory.thought_vector = opening
            values = {
                "think_sim": float(memory.thought_vector @ thought),
                "topic_drift_sim": float(memory.question_vector @ query),
            }
            memory.thought_vector = thought
            found.append(Measured(values, tokens=int(tokens.lengths[rows].sum())))
        return found


class RegressorSource:
    def __init__(
        self, relation: Relation, model_directory: str, compute_settings: ComputeSettings
    ) -> None:
        self._relation, self._regressor = relation, Regressor(model_directory, compute_settings)
        self._run = Runner(self._regressor.model)

    def __call__(self, seen: Seen) -> list[Measured]:
        tokens = self._regressor.tokenize([self._relation.read(at) for at, _ in seen])
        return [
            Measured(dict(zip(self._relation.outputs, outputs, strict=True)), tokens=length)
            for outputs, length in zip(
                self._run(tokens).tolist(), tokens.lengths.tolist(), strict=True
            )
        ]
