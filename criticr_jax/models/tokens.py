"""Turns texts into token ids, with the length limit set by us and not by the tokeniser's file."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import tokenizers

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.folders import read_json

TOKENIZER_FILES = (
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "sentencepiece.bpe.model",
)


@dataclasses.dataclass(frozen=True)
class Tokens:
    """Many texts, end to end."""

    ids: np.ndarray  # int32 [tokens]
    lengths: np.ndarray  # int32 [texts]
    starts: np.ndarray  # int64 [texts]
    leading: np.ndarray  # int32 [texts]: tokens in a pair's first text, or in an unpooled prompt
    truncated: int = 0
    """How many texts were cut at the limit."""

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(
            np.concatenate([part.ids for part in parts]),
            lengths,
            np.cumsum(lengths) - lengths,
            np.concatenate([part.leading for part in parts]),
            sum(part.truncated for part in parts),
        )


class Tokenizer:
    def __init__(self, folder: Path, max_length: int, *, lower_case: bool = False) -> None:
        config = read_tokenizer_config(folder)
        self._backend = load_backend(folder)
        _follow_config(self._backend, config, read_json(folder / "config.json").get("model_type"))
        self._backend.no_padding()
        self._cut_side = "left" if config.get("truncation_side") == "left" else "right"
        self._backend.enable_truncation(max_length, direction=self._cut_side)
        self._max_length = max_length
        self._lower_case = lower_case

    @property
    def fingerprint(self) -> str:
        vocabulary = sorted(self._backend.get_vocab().items())
        # Behaviour rather than the file, whose spelling changes with the library's version.
        sample = self._backend.encode("Aé  ß中-1 unsplittable \n").ids
        return fingerprint_values([vocabulary, sample, self._cut_side])

    def texts(
        self, texts: Sequence[str], prompts: Sequence[str], *, skip_prompts: bool = False
    ) -> Tokens:
        """With `skip_prompts`, each text's prompt is marked to be left out of pooling."""
        encodings = self._encode(prompt + text for prompt, text in zip(prompts, texts, strict=True))
        skipped = list({prompt for prompt in prompts if prompt}) if skip_prompts else []
        # A closing [SEP] or end token belongs to the text.
        lengths = {
            prompt: len(alone) - sum(alone.special_tokens_mask[-1:])
            for prompt, alone in zip(skipped, self._encode(skipped), strict=True)
        }
        return self._gather(encodings, [lengths.get(prompt, 0) for prompt in prompts])

    def pairs(self, pairs: Sequence[tuple[str, str]]) -> tuple[Tokens, list[tokenizers.Encoding]]:
        """Also returns the encodings, which map tokens back to characters."""
        encodings = self._backend.encode_batch(list(pairs))
        # Everything through the first [SEP], which is the second special token.
        leading = [encoding.sequence_ids.index(None, 1) + 1 for encoding in encodings]
        return self._gather(encodings, leading), encodings

    def _encode(self, texts: Iterable[str]) -> list[tokenizers.Encoding]:
        return self._backend.encode_batch_fast(
            list(map(str.lower, texts) if self._lower_case else texts)
        )

    def _gather(self, encodings: list[tokenizers.Encoding], leading: Sequence[int]) -> Tokens:
        lengths = np.fromiter(map(len, encodings), np.int32, len(encodings))
        all_ids = itertools.chain.from_iterable(encoding.ids for encoding in encodings)
        at_limit = np.flatnonzero(lengths == self._max_length)
        return Tokens(
            np.fromiter(all_ids, np.int32, lengths.sum()),
            lengths,
            np.cumsum(lengths) - lengths,
            np.asarray(leading, np.int32),
            sum(bool(encodings[row].overflowing) for row in at_limit),
        )


def read_tokenizer_config(folder: Path) -> dict:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.exists() else {}


def load_backend(folder: Path) -> tokenizers.Tokenizer:
    try:
        if (folder / "tokenizer.json").exists():
            backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        else:
            word_pieces = tokenizers.BertWordPieceTokenizer(str(folder / "vocab.txt"))
            backend = tokenizers.Tokenizer.from_str(word_pieces.to_str())
    except Exception as error:  # tokenizers raises nothing narrower
        raise CriticrError(
            f"{folder} has no readable tokenizer.json or vocab.txt ({error}). "
            "Save the model's tokeniser into the folder."
        ) from None
    return backend


def _follow_config(backend: tokenizers.Tokenizer, config: dict, model_type: str | None) -> None:
    """As in transformers, the config and the class that it names win over tokenizer.json."""
    steps = tokenizers.pre_tokenizers
    kind = (config.get("tokenizer_class") or "").removesuffix("Fast") or model_type
    if kind in ("XLMRobertaTokenizer", "xlm-roberta", "gte"):
        # Many of these files would make a token of a trailing space, as SentencePiece never does.
        scheme = "always" if config.get("add_prefix_space", True) else "never"
        backend.pre_tokenizer = steps.Sequence(
            [steps.WhitespaceSplit(), steps.Metaspace(prepend_scheme=scheme)]
        )
    if kind in ("RobertaTokenizer", "roberta"):
        backend.pre_tokenizer = steps.ByteLevel(
            add_prefix_space=bool(config.get("add_prefix_space"))
        )
    if isinstance(normalizer := backend.normalizer, tokenizers.normalizers.BertNormalizer):
        backend.normalizer = tokenizers.normalizers.BertNormalizer(
            clean_text=normalizer.clean_text,
            handle_chinese_chars=config.get(
                "tokenize_chinese_chars", normalizer.handle_chinese_chars
            ),
            strip_accents=config.get("strip_accents", normalizer.strip_accents),
            lowercase=config.get("do_lower_case", normalizer.lowercase),
        )
