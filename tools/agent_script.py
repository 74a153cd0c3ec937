"""A stand-in for a greedy LLM and a retriever: synthetic text of real agents' lengths.

`turn_lengths.json` holds 100 quantiles of each count in the published runs of R1-Searcher (Song
et al., 2025; 1,404 runs) and of FireAct's ReAct agents (Chen et al., 2023; 785 runs), in SmolLM2's
tokens. A reply depends on the prompt alone, and a thought on the passages before it.
"""

import dataclasses
import hashlib
import json
import re
import zlib
from pathlib import Path

import numpy as np

TURN_LENGTHS = json.loads(Path(__file__).with_name("turn_lengths.json").read_text())
TOKEN = r" ?\w+|[^\w\s]+|\s+"
WORDS = ["the", "of", "and", "city", "film", "born", "year", "name", "first", "known", "was", "in"]
REASON_TOKENS = 60
INSTRUCTION_TOKENS = 16

_TEXT = np.random.default_rng(0).choice([f" {word}" for word in WORDS], 2**16).tolist()
_PLACE = re.compile(r"\bq(\d+)s(\d+)a(\d+)\b")


@dataclasses.dataclass(frozen=True)
class Part:
    """A tag of a reply, around so many free words and then a fixed ending."""

    opening: str
    words: int
    ending: str
    closing: str


@dataclasses.dataclass(frozen=True)
class Script:
    lengths: str = "r1-searcher"
    acceptance: float = 0.7

    def reply(self, prompt: str) -> str:
        """All that the model would go on to write, if nothing stopped it."""
        parts, written = self.plan(prompt)
        seed = prompt.removesuffix(written)
        whole = "".join(p.opening + words(seed, p.words) + p.ending + p.closing for p in parts)
        if not whole.startswith(written):
            raise ValueError(f"The model never wrote {written!r}.")
        return whole.removeprefix(written)

    def plan(self, prompt: str) -> tuple[list[Part], str]:
        """The shape of the reply, and how much of it the prompt already holds."""
        if "Failed query:" in prompt:
            question, search, attempt = map(int, _PLACE.search(prompt).groups())
            instruction = Part("<instruction>", INSTRUCTION_TOKENS, "", "</instruction>\n")
            return [instruction, self._query("query", f"q{question}s{search}a{attempt + 1}")], ""
        if "Current sub-query:" in prompt:
            is_accepted = _draw("verdict", _PLACE.search(prompt)[0]) < self.acceptance
            verdict = f"<satisfactory>{'yes' if is_accepted else 'no'}</satisfactory>\n"
            return [Part(f"{verdict}<reason>", REASON_TOKENS, "", "</reason>")], ""
        question = re.search(r"Question: (q\d+)", prompt)[1]
        *before, written = prompt.rpartition("assistant\n")[2].split("</information>\n\n")
        place = before and _PLACE.findall(before[-1])[-1]
        tokens = self._length("thought" if before else "first_thought", question, place)
        thought = Part("<think>", tokens, "", "</think>\n")
        if len(before) < self._length("searches", question):
            return [thought, self._query("search", f"{question}s{len(before)}a0")], written
        return [
            thought,
            Part("<answer>", self._length("answer", question), "", "</answer>"),
        ], written

    def hits(self, query: str, k: int) -> list[dict]:
        place = found[0] if (found := _PLACE.search(query)) else "any"
        texts = (words((place, rank), self._length("passage", place, rank)) for rank in range(k))
        return [
            {"document": {"id": f"{place}-{rank}", "contents": f"{place}\n{text}"}, "score": -rank}
            for rank, text in enumerate(texts)
        ]

    def _query(self, tag: str, place: str) -> Part:
        return Part(f"<{tag}>", self._length("query", place) - 1, f" {place}", f"</{tag}>")

    def _length(self, of: str, *key: object) -> int:
        quantiles = TURN_LENGTHS[self.lengths][of]
        return quantiles[int(_draw(of, *key) * len(quantiles))]


def question(number: int) -> str:
    return f"q{number}{words(number, 18)}?"


def words(seed: object, count: int) -> str:
    start = zlib.crc32(str(seed).encode()) % (len(_TEXT) - count)
    return "".join(_TEXT[start : start + count])


def write_tokenizer(folder: Path) -> None:
    """Splits text as the simulated server does, and has a ChatML template."""
    import tokenizers
    import transformers

    known = ["<unk>", "<", "</", ">", "think", "\n", *(f" {word}" for word in WORDS)]
    vocabulary = {token: number for number, token in enumerate(known)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(TOKEN), "isolated")
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\\n' }}"
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template
    ).save_pretrained(folder)


def _draw(*key: object) -> float:
    """Uniform in [0, 1), and the same for the same key."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=4).digest()) / 2**32
