"""Compares an answer with the gold ones. Each measure takes the best over their aliases."""

import collections
import functools
import re
import string
import unicodedata
from collections.abc import Sequence

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_CLOSED_ANSWERS = {"yes", "no", "noanswer"}


# Callers compare one text with several others.
@functools.lru_cache(64)
def normalize(text: str) -> str:
    # A Mac may save an accent apart from its letter.
    bare = unicodedata.normalize("NFC", text).lower().translate(_NO_PUNCTUATION)
    return " ".join(_ARTICLES.sub(" ", bare).split())


def is_findable(answer: str) -> bool:
    """A passage holds yes or no by chance, or not at all."""
    return normalize(answer) not in ("", *_CLOSED_ANSWERS)


def exact_match(answer: str | None, golden_answers: Sequence[str]) -> bool:
    return answer is not None and normalize(answer) in map(normalize, golden_answers)


def contains_answer(answer: str | None, golden_answers: Sequence[str]) -> bool:
    """Whether a gold answer stands in the answer as whole words. Looser than exact match."""
    padded = f" {normalize(answer or '')} "
    return answer is not None and any(f" {normalize(gold)} " in padded for gold in golden_answers)


def f1(answer: str | None, golden_answers: Sequence[str], *, strict_yes_no: bool = False) -> float:
    """With `strict_yes_no`, as in HotpotQA's scorer, yes and no earn no partial credit."""
    if answer is None:
        return 0.0
    given = normalize(answer)
    return max((_f1(given, normalize(gold), strict_yes_no) for gold in golden_answers), default=0.0)


def _f1(given: str, gold: str, strict_yes_no: bool) -> float:
    if not given or not gold or (strict_yes_no and _CLOSED_ANSWERS & {given, gold}):
        return float(given == gold)
    given_words, gold_words = given.split(), gold.split()
    shared = (collections.Counter(given_words) & collections.Counter(gold_words)).total()
    return 2 * shared / (len(given_words) + len(gold_words))
