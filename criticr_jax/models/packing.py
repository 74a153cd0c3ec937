"""Lays texts end to end in one token stream of a static shape.

Dense layers run on the stream, so they never see padding between texts. So do the Triton kernels.
XLA's attention needs rectangles: texts are ranked by length and cut into a few bands, each as wide
as its longest.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from criticr_jax.models.tokens import Tokens


class StreamShape(NamedTuple):
    """The static sizes of a stream."""

    tokens: int
    rows: int
    """The most texts that it holds."""
    bands: tuple[tuple[int, int], ...] = ()
    """(rows, width) of each band, widest first. The Triton kernels need none."""

    @classmethod
    def from_bands(cls, tokens: int, bands: tuple[tuple[int, int], ...]) -> Self:
        """Returns the shape whose rows are those of `bands`."""
        return cls(tokens, sum(rows for rows, _ in bands), bands)


class Band(NamedTuple):
    places: Any  # int32 [rows, width]: each cell's place in the stream; past its end if empty
    lengths: Any  # int32 [rows]; 0 for an unused row


class Stream(NamedTuple):
    """Texts end to end, then padding. Each text has a row, in which heads return its result."""

    token_ids: Any  # int32 [tokens]
    positions: Any  # int32 [tokens]; 0 for padding
    token_rows: Any  # int32 [tokens]: the row of a token's text; the row count for padding
    text_ids: Any  # int32 [rows]: which text a row holds, to key dropout
    lengths: Any  # int32 [rows]; 0 for an unused row
    leading: Any  # int32 [rows], as in Tokens
    cells: Any = None  # int32 [tokens]: each token's cell among all bands; past their end if unused
    bands: tuple[Band, ...] = ()

    def broadcast_rows(self, values: jax.Array) -> jax.Array:  # [rows, ...] to [tokens, ...]
        """Gives each token the value of its text's row, and padding zero."""
        return _take(jnp.asarray(values), self.token_rows)

    def find_text_ranges(self) -> tuple[jax.Array, jax.Array]:  # each int32 [tokens]
        """Returns each token's text's start and end index. A padding token is its own text."""
        starts = jnp.arange(len(self.positions), dtype=jnp.int32) - self.positions
        return starts, starts + jnp.maximum(self.broadcast_rows(self.lengths), 1)


def pack(tokens: Tokens, texts: np.ndarray, shape: StreamShape) -> Stream:
    """Packs `texts[i]` as row i. With bands, the texts must come longest first."""
    lengths = tokens.lengths[texts]
    starts = np.cumsum(lengths) - lengths
    rows = np.repeat(np.arange(len(texts)), lengths)
    positions = np.arange(len(rows)) - starts[rows]
    stream = Stream(
        token_ids=_pad(tokens.ids[tokens.starts[texts][rows] + positions], shape.tokens),
        positions=_pad(positions, shape.tokens),
        token_rows=_pad(rows, shape.tokens, shape.rows),
        text_ids=_pad(texts, shape.rows),
        lengths=_pad(lengths, shape.rows),
        leading=_pad(tokens.leading[texts], shape.rows),
    )
    if not shape.bands:
        return stream
    lengths, starts = stream.lengths, _pad(starts, shape.rows)
    row_widths = np.repeat(*np.transpose(shape.bands)[::-1])
    if np.any(lengths > row_widths):
        raise ValueError(f"Texts of lengths {lengths} do not fit the bands {shape.bands}.")
    bands, first = [], 0
    for count, width in shape.bands:
        own = slice(first, first := first + count)
        columns = np.arange(width)
        places = np.where(columns < lengths[own, None], starts[own, None] + columns, shape.tokens)
        bands.append(Band(places.astype(np.int32), lengths[own]))
    cells = (np.cumsum(row_widths) - row_widths)[rows] + positions
    return stream._replace(cells=_pad(cells, shape.tokens, row_widths.sum()), bands=tuple(bands))


def _pad(values: np.ndarray, size: int, fill_value: int = 0) -> np.ndarray:
    padded = np.full(size, fill_value, np.int32)
    padded[: len(values)] = values
    return padded


# Each move is the other's transpose. Saying so makes both gradients gathers, where JAX would
# emit a scatter-add, which is slow and on a GPU not reproducible.
@jax.custom_vjp
def to_bands(
    values: jax.Array,  # [tokens, features]
    stream: Stream,
) -> list[jax.Array]:  # each [rows, width, features], zero in empty cells
    return [_take(values, band.places) for band in stream.bands]


@jax.custom_vjp
def to_stream(
    bands: list[jax.Array],  # each [rows, width, features]
    stream: Stream,
) -> jax.Array:  # [tokens, features], zero in unused places
    return _take(
        jnp.concatenate([band.reshape(-1, band.shape[-1]) for band in bands]), stream.cells
    )


to_bands.defvjp(
    lambda values, stream: (to_bands(values, stream), stream),
    lambda stream, gradient: (to_stream(gradient, stream), None),
)
to_stream.defvjp(
    lambda bands, stream: (to_stream(bands, stream), stream),
    lambda stream, gradient: (to_bands(gradient, stream), None),
)


def _take(values: jax.Array, places: jax.Array) -> jax.Array:
    return values.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)
