"""Pretrained models that read two texts together: a cross-encoder and an extractive reader."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import read_json
from criticr_jax.models.architectures import read_architecture
from criticr_jax.models.heads import PairScorer, SpanReader
from criticr_jax.models.hub import fetch_weights, find_model
from criticr_jax.models.inference import Runner
from criticr_jax.models.kernels.selection import select_compute
from criticr_jax.models.settings import ComputeSettings
from criticr_jax.models.tokens import Tokenizer
from criticr_jax.models.weights import StoredEncoder

_MAX_LENGTH = 256
POOLER, CLASSIFIER = "pooler.dense", "classifier"


class Relevance(NamedTuple):
    score: float
    tokens: int


class Span(NamedTuple):
    text: str
    score: float
    """The sum of the start and end logits; -inf if there was nothing to read."""
    tokens: int = 0
    """How many were read to find it."""


class CrossEncoder:
    def __init__(self, name: str, compute_settings: ComputeSettings) -> None:
        model, self._tokenizer = load_pair_model(
            name, compute_settings, PairScorer, POOLER, CLASSIFIER
        )
        self._run = Runner(model)

    def score(self, pairs: Sequence[tuple[str, str]]) -> list[Relevance]:
        tokens = self._tokenizer.pairs(pairs)[0]
        return list(map(Relevance, self._run(tokens)[:, 0].tolist(), tokens.lengths.tolist()))


class Reader:
    def __init__(self, name: str, compute_settings: ComputeSettings) -> None:
        model, self._tokenizer = load_pair_model(name, compute_settings, SpanReader, "qa_outputs")
        self._run = Runner(model)

    def read(self, pairs: Sequence[tuple[str, str]]) -> list[Span]:
        """The best answer to each question from its passage."""
        tokens, encodings = self._tokenizer.pairs(pairs)
        spans = []
        for (_, passage), encoding, best in zip(pairs, encodings, self._run(tokens), strict=True):
            first, last, score = best
            offsets = encoding.offsets
            text = passage[offsets[int(first)][0] : offsets[int(last)][1]]
            spans.append(Span(text, float(score), len(encoding)))
        return spans


def load_pair_model[Head: (PairScorer, SpanReader)](
    name: str,
    compute_settings: ComputeSettings,
    head: type[Head],
    *linears: str,
    max_length: int = _MAX_LENGTH,
) -> tuple[Head, Tokenizer]:
    stored = StoredEncoder(find_pair_model(name))
    head_tensors = [f"{linear}.{part}" for linear in linears for part in ("weight", "bias")]
    encoder = stored.load(select_compute(compute_settings, stored.config), head_tensors)
    model = head(encoder, *map(stored.linear, linears))
    return model, Tokenizer(stored.folder, min(max_length, stored.config.positions))


def find_pair_model(name: str) -> Path:
    folder = find_model(name, weights=False)
    read_architecture(folder)
    # The others join a pair's texts, and name their heads, in other ways.
    if (kind := read_json(folder / "config.json")["model_type"]) not in ("bert", "distilbert"):
        raise CriticrError(
            f"{name} is a {kind} model, which can only be an embedder. "
            "Use a bert or distilbert model to read pairs of texts."
        )
    fetch_weights(name, folder, folder)
    return folder
