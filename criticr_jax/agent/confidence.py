"""A probe's confidence, from the log-probabilities that a back end gives with its reply."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# vLLM and OpenAI write -9999 where they have no value.
_LEAST_REAL = -9000


class Token(NamedTuple):
    text: str
    log_probability: Any
    """As the server sent it, which may be null or not a number."""


def mean_log_probability(
    tokens: Sequence[Token], locate: Callable[[str], tuple[int, int]]
) -> float | None:
    """Over the answer, which `locate` finds in the tokens' own text.

    A token that reaches into the closing tag is the tag's. None if any value is unusable.
    """
    start, end = locate("".join(token.text for token in tokens))
    values, position = [], 0
    for token in tokens:
        position += len(token.text)
        if start < position <= end:
            values.append(token.log_probability)
    return statistics.fmean(values) if values and all(map(_is_real, values)) else None


def read_tokens(logprobs: Any) -> tuple[Token, ...]:
    """From a completion's or a chat reply's `logprobs`. An odd form counts as none."""
    try:
        if logprobs.get("content"):
            pairs = [(entry["token"], entry["logprob"]) for entry in logprobs["content"]]
        else:
            pairs = list(zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True))
        return tuple(Token(text + "", value) for text, value in pairs)
    except (LookupError, TypeError, AttributeError, ValueError):
        return ()


def _is_real(value: Any) -> bool:
    return type(value) in (int, float) and _LEAST_REAL < value < math.inf
