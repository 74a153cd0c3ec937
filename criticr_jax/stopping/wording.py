"""Features of how a question and its partial answer are worded. They need no model."""

import math
from collections.abc import Collection, Sequence

from criticr_jax.evaluation.answers import normalize
from criticr_jax.stopping.iterations import Iteration

# English alone. In another language these never vary, and so count for nothing.
_ASKING = ("who", "when", "where", "what", "which", "how", "or", "both", "year")
_YES_NO_OPENINGS = {"is", "are", "was", "were", "do", "does", "did"}

QUESTION_FEATURES = (
    "question_words",
    "titles_in_question",
    "question_in_passages",
    "asks_yes_no",
    *(f"asks_{word}" for word in _ASKING),
)
ANSWER_FEATURES = ("answer_words", "answer_in_question", "answer_has_digit", "answer_capitals")


def describe_question(at: Iteration) -> dict[str, float]:
    asked, titles = normalize(at.question).split(), normalize(at.titles).split()
    values = (
        len(asked),
        _share(titles, set(asked)),
        _share(asked, {*titles, *normalize(at.passage_text).split()}),
        not _YES_NO_OPENINGS.isdisjoint(asked[:1]),
        *(word in asked for word in _ASKING),
    )
    return dict(zip(QUESTION_FEATURES, map(float, values), strict=True))


def describe_answer(at: Iteration) -> dict[str, float]:
    if not (written := (at.answers[-1] or "").split()):
        return dict.fromkeys(ANSWER_FEATURES, math.nan)
    words = normalize(" ".join(written)).split()
    values = (
        len(words),
        _share(words, set(normalize(at.question).split())),
        any(map(str.isdigit, "".join(written))),
        sum(word[0].isupper() for word in written) / len(written),
    )
    return dict(zip(ANSWER_FEATURES, map(float, values), strict=True))


def _share(words: Sequence[str], among: Collection[str]) -> float:
    return sum(word in among for word in words) / len(words) if words else math.nan
