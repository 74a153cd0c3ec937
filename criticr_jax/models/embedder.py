"""The one embedding function, shared by training, indexing and search."""

import concurrent.futures
import functools
import itertools
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_file, fingerprint_values
from criticr_jax.data.progress import Advance
from criticr_jax.models.description import Description, describe
from criticr_jax.models.heads import Dense, EmbeddingModel
from criticr_jax.models.hub import fetch_weights, find_model, is_hub_name
from criticr_jax.models.inference import Runner
from criticr_jax.models.kernels.selection import select_compute
from criticr_jax.models.serialization import serialize_description
from criticr_jax.models.settings import ModelSettings
from criticr_jax.models.tensor_files import weight_files
from criticr_jax.models.tokens import Tokenizer, Tokens
from criticr_jax.models.weights import StoredEncoder, load_linear

TextKind = Literal["query", "passage"]


class Embedder:
    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.folder = find_model(settings.model, weights=False)
        self.description = description = describe(self.folder, settings)
        heads = [module.folder for module in description.dense]
        fetch_weights(settings.model, self.folder, description.transformer, heads)
        directories = [description.transformer, *heads]
        # Hashing the weights takes about as long as loading them.
        with concurrent.futures.ThreadPoolExecutor() as pool:
            digests = pool.map(
                fingerprint_file, [*itertools.chain(*map(weight_files, directories))]
            )
            self.tokenizer = Tokenizer(
                description.transformer, description.max_length, lower_case=description.lower_case
            )
            stored = StoredEncoder(description.transformer)
            self.model = EmbeddingModel(
                stored.load(select_compute(settings, description.encoder)),
                description.pooling,
                _load_dense(description),
                description.normalize,
            )
        self._weights_fingerprint = fingerprint_values(digests)
        self._runners: dict[int, Runner] = {}
        self._placing = threading.Lock()

    @property
    def hub_name(self) -> str | None:
        """None for a model given as a folder."""
        name = self.settings.model
        return name.partition("@")[0] if is_hub_name(name) else None

    @property
    def dimensions(self) -> int:
        return self.description.dimensions

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        """Everything that decides a vector, apart from rounding."""
        return serialize_description(self.description) | {
            "weights": self._weights_fingerprint,
            "tokenizer": self.tokenizer.fingerprint,
        }

    def query_prompt(self, instruction: str | None) -> str:
        """The folder's own prompt if there is no instruction, or if the model takes none."""
        frame = self.description.instruction_frame
        return instruction.join(frame) if instruction and frame else self.description.query_prompt

    def tokenize(
        self, texts: Iterable[str], kind: TextKind, instructions: Sequence[str] | None = None
    ) -> Tokens:
        """`instructions` has one for each text. Passages take none."""
        texts, description = list(texts), self.description
        if instructions is None:
            instructions = [""] * len(texts)
        if isinstance(instructions, str) or len(instructions) != len(texts):
            raise CriticrError(f"Give a list of {len(texts)} instructions, one for each text.")
        if kind == "query":
            prompts = list(map(self.query_prompt, instructions))
        else:
            prompts = [description.passage_prompt] * len(texts)
        return self.tokenizer.texts(texts, prompts, skip_prompts=not description.include_prompt)

    def embed(
        self, texts: Iterable[str], kind: TextKind, instructions: Sequence[str] | None = None
    ) -> np.ndarray:  # float32 [texts, dimensions]
        return self.embed_tokens(self.tokenize(texts, kind, instructions))

    def embed_tokens(
        self, tokens: Tokens, device: int = 0, advance: Advance | None = None
    ) -> np.ndarray:
        """`device` counts this host's devices. Threads may call this at once."""
        if not len(tokens.lengths):
            return np.empty((0, self.dimensions), np.float32)
        vectors = self.get_runner(device)(tokens, advance)
        if not np.isfinite(vectors).all():
            raise CriticrError(
                f"{self.settings.model} gives vectors that are not finite. Check its weights."
            )
        return vectors

    def warm_up(self, longest: int) -> None:
        """Compiles every program for texts of up to that many tokens."""
        self.get_runner(0).warm_up(
            self.tokenize([], "query"), min(longest, self.description.max_length)
        )

    def get_runner(self, device: int) -> Runner:
        """Returns the runner of this host's `device`. The first call transfers the weights."""
        with self._placing:
            if device not in self._runners:
                self._runners[device] = Runner(self.model, device)
            return self._runners[device]


def _load_dense(description: Description) -> list[Dense]:
    layers, width = [], description.encoder.width
    for module in description.dense:
        layers.append(Dense(load_linear(module.folder, width, module.outputs), module.activation))
        width = module.outputs
    return layers
