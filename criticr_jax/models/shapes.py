"""Chooses the few stream shapes that work is packed into, since each shape costs a compile."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from criticr_jax.models.packing import StreamShape

_MOST_BANDS = 4
_MOST_CANDIDATE_CUTS = 32
_SHORT = 48
# Without bands an unused row costs only its share of the output.
_TOKENS_PER_ROW = 12


def fit_bands(
    longest: np.ndarray,  # int [rows]: the greatest length that each row must hold, descending
) -> tuple[tuple[int, int], ...]:
    """Cuts rows into the bands that hold them in the fewest cells."""
    widths = round_up(np.maximum(longest, 1), 16)
    drops = np.flatnonzero(np.diff(widths)) + 1
    candidates = drops[:: max(1, -(-len(drops) // _MOST_CANDIDATE_CUTS))].tolist()

    def bands_at(cuts: Sequence[int]) -> tuple[tuple[int, int], ...]:
        edges = itertools.pairwise([0, *cuts, len(widths)])
        return tuple((end - start, int(widths[start])) for start, end in edges)

    choices = itertools.combinations(candidates, min(_MOST_BANDS - 1, len(candidates)))
    return min(map(bands_at, choices), key=lambda bands: sum(r * w for r, w in bands))


def split_for_inference(
    lengths: np.ndarray,  # int [texts]
    token_budgets: Sequence[int],  # ascending
) -> Iterator[tuple[np.ndarray, StreamShape]]:
    """Groups texts of like length. Shapes come from a fixed ladder of widths and budgets."""
    order = np.argsort(-lengths, kind="stable")
    ends = np.cumsum(lengths[order])
    first = 0
    while first < len(order):
        longest, used = int(lengths[order[first]]), ends[first - 1] if first else 0
        width = _ladder_width(longest)
        # Texts too short for this band are left to a narrower one, if they fill a small stream.
        shorter = np.searchsorted(-lengths[order[first:]], -(width // 2))
        wanted = ends[-1] - used
        if shorter and width > _SHORT and ends[-1] - ends[first + shorter - 1] > token_budgets[0]:
            wanted = ends[first + shorter - 1] - used
        shape = _stream_of(_cheapest_budget(int(wanted), token_budgets), width)
        if len(order) == 1 and width <= _SHORT:
            shape = _lone_text(width)
        fitting = int(np.searchsorted(ends, used + shape.tokens, side="right")) - first
        count = min(shape.rows, fitting)
        yield order[first : first + count], shape
        first += count


def inference_shapes(longest: int, token_budgets: Sequence[int]) -> set[StreamShape]:
    """All that `split_for_inference` can give for texts of up to that many tokens."""
    widths = set(map(_ladder_width, range(1, longest + 1)))
    shapes = set(itertools.starmap(_stream_of, itertools.product(token_budgets, widths)))
    return shapes | {_lone_text(width) for width in widths if width <= _SHORT}


def split_without_bands(
    lengths: np.ndarray,  # int [texts]
    token_budgets: Sequence[int],  # ascending
) -> Iterator[tuple[np.ndarray, StreamShape]]:
    """Cuts texts into streams in their own order. Any lengths may share a stream."""
    ends, first = np.cumsum(lengths), 0
    while first < len(lengths):
        used = ends[first] - lengths[first]
        remaining = max(int(ends[-1] - used), (len(lengths) - first) * _TOKENS_PER_ROW)
        budgets = [budget for budget in token_budgets if budget >= lengths[first]]
        budgets = budgets or [1 << int(lengths[first] - 1).bit_length()]
        shape = create_unbanded_shape(_cheapest_budget(remaining, budgets))
        last = min(int(np.searchsorted(ends, used + shape.tokens, "right")), first + shape.rows)
        yield np.arange(first, last), shape
        first = last


def create_unbanded_shape(token_count: int) -> StreamShape:
    """Returns the shape that `split_without_bands` gives a stream of `token_count` tokens."""
    return StreamShape(token_count, -(-token_count // _TOKENS_PER_ROW))


def _stream_of(budget: int, width: int) -> StreamShape:
    tokens = max(budget, width)
    # Short texts fill less of their rows, and spare rows cost them little attention.
    rows = -(-tokens * 8 // (width * (4 if width <= _SHORT else 7)))
    return StreamShape.from_bands(tokens, ((rows, width),))


def _lone_text(width: int) -> StreamShape:
    """A single query would pay for the whole of the smallest budget."""
    return StreamShape.from_bands(width, ((1, width),))


def _cheapest_budget(tokens: int, budgets: Sequence[int]) -> int:
    """A stream costs its whole budget, and a call about one and a half of the smallest."""
    call = 1.5 * budgets[0]
    return min(budgets, key=lambda budget: (budget + call) / max(1, min(budget, tokens)))


def round_up(values: np.ndarray, multiple: int) -> np.ndarray:
    return -(-values // multiple) * multiple


def _ladder_width(length: int) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192, 256, 384, ..."""
    power = max(16, 1 << (length - 1).bit_length())
    return power * 3 // 4 if power > 32 and length <= power * 3 // 4 else power
