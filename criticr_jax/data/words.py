"""Splits text into stemmed words, for BM25 and for counting the passages that hold each."""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Self

import bm25s
import pydantic
import Stemmer

from criticr_jax.data.errors import CriticrError


class TermCounts(pydantic.BaseModel):
    language: str
    passages: int
    holding: dict[str, int]
    """For each word that more than one passage holds. Any other counts as held by one."""

    @classmethod
    def of(cls, batches: Iterable[Sequence[str]], language: str) -> Self:
        passages, counts = 0, collections.Counter[str]()
        for texts in batches:
            passages += len(texts)
            counts.update(itertools.chain.from_iterable(map(set, split_words(texts, language))))
        holding = {word: count for word, count in sorted(counts.items()) if count > 1}
        return cls(language=language, passages=passages, holding=holding)

    def greatest_idf(self, queries: Sequence[str]) -> list[float]:
        """ln(N / df) of each query's rarest word; NaN if it has no word."""
        rarest = (
            min((self.holding.get(word, 1) for word in words), default=math.nan)
            for words in split_words(queries, self.language)
        )
        return [math.log(self.passages / count) for count in rarest]


def check_language(language: str) -> None:
    if language not in (known := ["none", *Stemmer.algorithms()]):
        raise CriticrError(f"BM25 has no language {language!r}. Use one of: {', '.join(known)}.")


def split_words(texts: Sequence[str], language: str) -> list[list[str]]:
    return bm25s.tokenize(
        list(texts),
        # bm25s's own pattern drops single characters, as in "vitamin D" and "Apollo 8".
        token_pattern=r"\w+",
        stopwords=getattr(bm25s.stopwords, f"STOPWORDS_{_suffix(language)}", ()),
        stemmer=None if language == "none" else Stemmer.Stemmer(language),
        return_ids=False,
        show_progress=False,
    )


def _suffix(language: str) -> str:
    return "EN" if language == "english" else language.upper()
