"""A cross-encoder that predicts numbers, in a folder that transformers and `CrossEncoder` load."""

import dataclasses
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import read_json, write_json
from criticr_jax.models.heads import PairScorer
from criticr_jax.models.pair_models import CLASSIFIER, POOLER, find_pair_model, load_pair_model
from criticr_jax.models.settings import ComputeSettings
from criticr_jax.models.tensor_files import StoredTensors
from criticr_jax.models.tensor_names import BERT
from criticr_jax.models.tokens import Tokens, load_backend, read_tokenizer_config
from criticr_jax.models.weights import StoredEncoder, write_tensors

_MAX_LENGTH = 512
_INITIAL_SPREAD = 0.02
_WORDS, _TYPES = (f"bert.{BERT.outer_modules[table]}.weight" for table in ("words", "types"))
_DESCRIPTION = "config.json", "tokenizer.json", "tokenizer_config.json"


class Regressor:
    def __init__(self, model_directory: Path | str, compute_settings: ComputeSettings) -> None:
        self.model, self._tokenizer = load_pair_model(
            str(model_directory),
            compute_settings,
            PairScorer,
            POOLER,
            CLASSIFIER,
            max_length=_MAX_LENGTH,
        )

    def tokenize(self, pairs: Sequence[tuple[str, str]]) -> Tokens:
        """Each pair is one sequence, of token type 0 throughout."""
        tokens = self._tokenizer.pairs(pairs)[0]
        return dataclasses.replace(tokens, leading=tokens.lengths)

    def save(self, begun_from: Path, out: Path) -> None:
        tensors = StoredEncoder(begun_from).with_weights_of(self.model.encoder)
        for name, linear in (f"bert.{POOLER}", self.model.pooler), (CLASSIFIER, self.model.output):
            assert linear.bias is not None
            tensors[f"{name}.weight"] = np.asarray(linear.kernel[...]).T
            tensors[f"{name}.bias"] = np.asarray(linear.bias[...])
        # Other libraries give a pair's second text type 1, which must then change nothing.
        tensors[_TYPES] = tensors[_TYPES][[0] * len(tensors[_TYPES])]
        write_tensors(out, tensors)
        for name in _DESCRIPTION:
            shutil.copyfile(begun_from / name, out / name)


def find_base(name: str) -> Path:
    folder = find_pair_model(name)
    if read_json(folder / "config.json")["model_type"] != "bert":
        raise CriticrError(f"{name} is no bert model. Give --encoder one, such as a MiniLM.")
    return folder


def write_untrained(
    base: Path, out: Path, markers: Sequence[str], means: Mapping[Any, float], seed: int
) -> None:
    """The base's encoder, with new words, and a named output that starts near each mean."""
    random, config, stored = (
        np.random.default_rng(seed),
        read_json(base / "config.json"),
        StoredTensors(base),
    )
    width, tokenizer = config["hidden_size"], load_backend(base)
    tokenizer.add_special_tokens(list(markers))

    def noise(*shape: int) -> np.ndarray:
        return random.normal(0, _INITIAL_SPREAD, shape)

    tensors = {f"bert.{POOLER}.weight": noise(width, width), f"bert.{POOLER}.bias": np.zeros(width)}
    for name in stored:
        plain = BERT.plain(name)
        if plain.startswith(POOLER) or not plain.startswith((*BERT.unused, CLASSIFIER)):
            tensors[f"bert.{plain}"] = stored[name]
    words = tensors[_WORDS].astype(np.float32)
    added = max(0, tokenizer.get_vocab_size() - len(words))
    tensors[_WORDS] = np.concatenate([words, words.mean(0) + noise(added, width)])
    tensors[f"{CLASSIFIER}.weight"] = noise(len(means), width)
    tensors[f"{CLASSIFIER}.bias"] = np.array(list(means.values()))
    write_tensors(out, {name: tensor.astype(np.float32) for name, tensor in tensors.items()})
    config = {key: value for key, value in config.items() if "dtype" not in key} | {
        "architectures": ["BertForSequenceClassification"],
        "vocab_size": len(tensors[_WORDS]),
        "problem_type": "regression",
        "id2label": dict(enumerate(means)),
        "label2id": {label: number for number, label in enumerate(means)},
        "sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"},
    }
    write_json(out / "config.json", config)
    limit = {"model_max_length": min(_MAX_LENGTH, config["max_position_embeddings"])}
    described = read_tokenizer_config(base) | limit
    # With this, transformers would pass over the added words in tokenizer.json.
    described.pop("added_tokens_decoder", None)
    write_json(out / "tokenizer_config.json", described)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.save(str(out / "tokenizer.json"))
