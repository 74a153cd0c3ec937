"""Inputs for the benchmarks: a model with random weights, and texts of realistic lengths.

`lengths.json` holds 50 quantiles of the token counts of instructed queries, of Wikipedia
paragraphs (`natural`) and of 100-word Wikipedia passages (`words100`). Nothing in the product
was tuned on `short` or `uniform`, which are even spreads.
"""

import itertools
import json
import string
import tempfile
from pathlib import Path

import numpy as np

from criticr_jax.data.corpus import read_corpus
from criticr_jax.data.settings import CorpusFiles

# Width, layers, heads and the longest text.
SIZES = {
    "tiny": (32, 1, 2, 64),
    "minilm": (384, 6, 12, 256),
    "base": (768, 12, 12, 512),
    "stella": (1024, 24, 16, 512),
}
LENGTHS = json.loads(Path(__file__).with_name("lengths.json").read_text()) | {
    "short": list(range(8, 41)),
    "uniform": list(range(8, 257)),
}
PASSAGE_LENGTHS = [name for name in LENGTHS if name != "query"]

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_SPELLINGS = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
_WORDS = list(itertools.islice(_SPELLINGS, 30522 - len(_SPECIAL)))


def chosen_size(options, on_gpu: bool) -> str:
    """Returns --size, or the device's default."""
    return options.size or ("base" if on_gpu else "minilm")


def write_random_model(folder: Path, size: str) -> None:
    """Both sides train with hidden dropout 0.1 and no attention dropout."""
    import sentence_transformers
    import transformers

    width, layers, heads, longest = SIZES[size]
    if size == "stella" and "gte" not in transformers.CONFIG_MAPPING:
        raise RuntimeError(
            f"--size stella needs the GTE architecture, which transformers "
            f"{transformers.__version__} lacks. Install transformers 5.18 or later."
        )
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(
        "gte" if size == "stella" else "bert",
        vocab_size=len(_SPECIAL) + len(_WORDS),
        pad_token_id=0,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=4 * width,
        attention_probs_dropout_prob=0.0,
    )
    vocabulary = {word: number for number, word in enumerate([*_SPECIAL, *_WORDS])}
    with tempfile.TemporaryDirectory() as encoder_directory:
        transformers.AutoModel.from_config(config).save_pretrained(encoder_directory)
        tokenizer = transformers.BertTokenizer(vocab=vocabulary, model_max_length=longest)
        tokenizer.save_pretrained(encoder_directory)
        # This adds mean pooling.
        model = sentence_transformers.SentenceTransformer(encoder_directory, device="cpu")
        model.save(str(folder), create_model_card=False)


def passages(count: int, lengths: str, corpus: Path | None) -> list[str]:
    """Samples `corpus`, or with none generates texts with the distribution `lengths`."""
    random = np.random.default_rng(0)
    if corpus is None:
        return _texts(count, lengths, random)
    real = [passage.contents for passage in read_corpus(CorpusFiles(corpus=corpus))]
    return [real[row] for row in random.choice(len(real), count, replace=count > len(real))]


def queries(count: int) -> list[str]:
    """Generates texts with the lengths of instructed queries."""
    return _texts(count, "query", np.random.default_rng(1))


def write_questions(path: Path, texts: list[str]) -> None:
    """Writes a question file whose ids are row numbers."""
    write_lines(path, [{"id": str(row), "question": text} for row, text in enumerate(texts)])


def write_corpus(path: Path, texts: list[str]) -> None:
    """Writes a corpus file whose ids are row numbers."""
    write_lines(path, [{"id": str(row), "contents": text} for row, text in enumerate(texts)])


def write_pairs(path: Path, texts: list[str]) -> None:
    """Every row has one hard negative, since sentence-transformers cannot mix counts."""
    rows = zip(queries(len(texts) // 2), texts[0::2], texts[1::2], strict=True)
    write_lines(path, [{"query": q, "pos": [p], "neg": [n]} for q, p, n in rows])


def _texts(count: int, lengths: str, random: np.random.Generator) -> list[str]:
    # Each word is one token, and the tokeniser adds two more.
    word_counts = random.choice(LENGTHS[lengths], count) - 2
    # Words have one width, so all texts are slices of one gathered string.
    spaced_words = np.array([f"{word} " for word in _WORDS], "S")
    joined = random.choice(spaced_words, word_counts.sum()).tobytes().decode()
    offsets = [0, *(word_counts.cumsum() * spaced_words.itemsize).tolist()]
    return [joined[start : stop - 1] for start, stop in itertools.pairwise(offsets)]


def write_lines(path: Path, rows: list[dict]) -> None:
    """Writes `rows` as JSON Lines."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
