"""Finds a repeated id in a stream of records, at eight bytes a record."""

import array
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.rows import Parsed, Place


def refusing_repeats[Record](
    read: Callable[[], Iterable[Parsed[Record]]], remedy: str, key: str = "key"
) -> Iterator[Record]:
    """A repeat raises at the end of the stream, which is then read again to find its lines."""
    key_of = operator.attrgetter(key)

    def batches() -> Iterator[Sequence[Record]]:
        hashes = array.array("q")
        for _, _, records in read():
            hashes.fromlist(list(map(hash, map(key_of, records))))
            yield records
        (ordered := np.frombuffer(hashes, np.int64)).sort()
        if suspects := set(ordered[1:][ordered[1:] == ordered[:-1]].tolist()):
            name_repeat(suspects)

    def name_repeat(suspects: set[int]) -> None:
        firsts: dict[Hashable, tuple[Place, int]] = {}
        for place, numbers, records in read():
            for number, record in zip(numbers, records, strict=True):
                if (name := key_of(record)) in firsts:
                    first, at = firsts[name]
                    where = "on" if (first, at < number) == (place, True) else f"in {first.name},"
                    raise CriticrError(
                        f"{place.at(number)}: duplicate id {getattr(record, 'id', name)!r:.80}, "
                        f"first used {where} {first.unit} {at}. {remedy}."
                    )
                if hash(name) in suspects:
                    firsts[name] = place, number

    return itertools.chain.from_iterable(batches())
