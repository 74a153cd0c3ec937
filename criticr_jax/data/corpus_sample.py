"""A corpus's size and a sample of its passages, from the beginning of each large file."""

import dataclasses
import itertools
import random
from typing import IO

import msgspec

from criticr_jax.data.corpus import read_parts
from criticr_jax.data.formats.sources import Source
from criticr_jax.data.locations import Location
from criticr_jax.data.passages import Passage
from criticr_jax.data.settings import CorpusFiles
from criticr_jax.data.storage import open_file
from criticr_jax.data.unpacking import format_suffix

_MOST_BYTES_READ = 16 * 2**20
_SAMPLED_PASSAGES = 2000
# Their readers jump about in the file, so its position says nothing.
_READ_WHOLE = (".parquet", ".xlsx", ".xlsm")


@dataclasses.dataclass(frozen=True)
class CorpusSample:
    rows: int
    """Counted for a small file, and estimated for a large one."""
    bytes_per_row: float
    """As an index stores a passage."""
    contents: list[str]


def sample_corpus(files: CorpusFiles) -> CorpusSample:
    chooser, counter, rows = random.Random(0), itertools.count(1), 0.0
    sample: list[Passage] = []
    opened: list[IO[bytes]] = []

    def open_stored(path: Location) -> IO[bytes]:
        opened.append(open_file(path))
        return opened[-1]

    for given in files.corpus:
        source, own, share = Source.of(given), 0, 1.0
        can_stop = source.is_file and format_suffix(source.path) not in _READ_WHOLE
        opened.clear()
        for part in read_parts(files.model_copy(update={"corpus": [given]}), open_stored):
            own += len(part.records)
            for passage, seen in zip(part.records, counter, strict=False):
                if seen <= _SAMPLED_PASSAGES:
                    sample.append(passage)
                elif (place := chooser.randrange(seen)) < _SAMPLED_PASSAGES:
                    sample[place] = passage
            if can_stop and opened and own and opened[0].tell() > _MOST_BYTES_READ:
                share = opened[0].tell() / source.path.stat().st_size
                break
        rows += own / share
    size = sum(len(msgspec.json.encode(passage)) + 1 for passage in sample) / len(sample)
    return CorpusSample(round(rows), size, [passage.contents for passage in sample])
