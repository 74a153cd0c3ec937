"""Writes mined pairs as the JSON Lines that other trainers read."""

import collections
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fields import Row
from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.folders import open_folder
from criticr_jax.data.locations import Location
from criticr_jax.data.pair_dataset import read_pair_dataset
from criticr_jax.data.pairs import Pair
from criticr_jax.data.passages import Passage
from criticr_jax.data.storage import write_atomically
from criticr_jax.training.settings import PairLayout


def export_pairs(folder: Location, layout: PairLayout, out: Location) -> dict[str, Any]:
    """Those trainers fail on a row with no negative, so it gets another query's positive."""
    open_folder(folder, "pairs")
    if out.exists():
        raise CriticrError(f"{out} already exists. Delete it, or choose another --out.")
    pairs, chooser = [pair for _, pair in read_pair_dataset(folder)], random.Random(0)
    known = collections.defaultdict(set)
    for pair in pairs:
        known[pair.query].add(pair.positive.contents)
    counts = collections.Counter(pairs=len(pairs), lines=0, given_a_random_negative=0)
    with write_atomically(out) as stream:
        for pair in pairs:
            right = known[pair.query]
            if not (negatives := [p for p in pair.negatives if p.contents not in right]):
                start = chooser.randrange(len(pairs))
                others = (pairs[at - start].positive for at in range(len(pairs)))
                negatives = list(
                    itertools.islice((p for p in others if p.contents not in right), 1)
                )
                counts["given_a_random_negative"] += len(negatives)
            for row in _rows(pair, negatives, layout):
                stream.write(msgspec.json.encode(row) + b"\n")
                counts["lines"] += 1
    return dict(counts)


def _rows(pair: Pair, negatives: Sequence[Passage], layout: PairLayout) -> Iterator[Row]:
    positive, texts = pair.positive.contents, [negative.contents for negative in negatives]
    if layout == "flagembedding":
        yield {"query": pair.query, "pos": [positive], "neg": texts}
    elif layout == "tevatron":
        yield {
            "query_id": fingerprint_values([pair.query]),
            "query": pair.query,
            "positive_passages": [_titled(pair.positive)],
            "negative_passages": list(map(_titled, negatives)),
        }
    else:
        # Its trainer takes every column as a text, and needs the same ones in each row.
        yield from ({"anchor": pair.query, "positive": positive, "negative": t} for t in texts)


def _titled(passage: Passage) -> Row:
    title, has_title, text = passage.contents.partition("\n")
    title, text = (title, text) if has_title else ("", title)
    return {
        "docid": passage.id or fingerprint_values([passage.contents]),
        "title": title,
        "text": text,
    }
