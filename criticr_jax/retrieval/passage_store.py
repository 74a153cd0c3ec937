"""An index's own copy of the corpus, read by row from disk."""

import array
import contextlib
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import Location
from criticr_jax.data.passages import Passage
from criticr_jax.data.retriever import Hit
from criticr_jax.data.storage import RangeReader, remove, write_atomically
from criticr_jax.retrieval.array_file import ArrayFile
from criticr_jax.retrieval.rankings import Ranking
from criticr_jax.retrieval.shards import REMEDY, write_header

_TEXTS, _OFFSETS = "passages.jsonl", "passage_offsets.npy"
_DECODER = msgspec.json.Decoder(Passage)


class PassageStore:
    def __init__(self, folder: Location) -> None:
        self._offsets, path = ArrayFile(folder / _OFFSETS, REMEDY), folder / _TEXTS
        (size,) = self._offsets.read(len(self), len(self) + 1)
        if not path.is_file() or path.stat().st_size != size:
            raise CriticrError(f"{path} is missing or was changed. {REMEDY}")
        self._texts = RangeReader(path)

    @classmethod
    def write(cls, folder: Location, passages: Iterable[Passage]) -> None:
        """Reads `passages` only if the folder has no whole copy of them."""
        with contextlib.suppress(CriticrError):
            cls(folder)
            return
        offsets = array.array("q", [0])
        with write_atomically(folder / _TEXTS) as stream:
            for passage in passages:
                offsets.append(offsets[-1] + stream.write(msgspec.json.encode(passage) + b"\n"))
        with write_atomically(folder / _OFFSETS) as stream:
            write_header(stream, (len(offsets),), "int64")
            stream.write(memoryview(offsets).cast("B"))

    @staticmethod
    def remove(folder: Location) -> None:
        for name in (_OFFSETS, _TEXTS):
            remove(folder / name)

    def __len__(self) -> int:
        return self._offsets.shape[0] - 1

    def passages(self, rows: Sequence[int] | np.ndarray) -> list[Passage]:
        if isinstance(rows, range) and rows.step == 1:
            start, stop = self._offsets.read(rows.start, rows.stop + 1)[[0, -1]].tolist()
            lines = self._texts.read([start], [stop])[0].split(b"\n")[:-1]
        else:
            starts = np.asarray(rows, np.int64)
            edges = self._offsets.read_runs(starts, starts + 2).tolist()
            lines = self._texts.read(edges[0::2], edges[1::2])
        try:
            return list(map(_DECODER.decode, lines))
        except (ValueError, msgspec.MsgspecError):
            raise CriticrError(
                f"{self._texts.path} is damaged. Delete it and repeat the index command."
            ) from None

    def contents(self, rows: Sequence[int] | np.ndarray) -> list[str]:
        return [passage.contents for passage in self.passages(rows)]

    def hits(self, rankings: Sequence[Ranking]) -> list[list[Hit]]:
        # One read for all queries, since each costs a round trip on an object store.
        found = iter(self.passages(np.concatenate([rows for rows, _ in rankings])))
        return [
            [Hit(p.id, score, p.contents) for score, p in zip(scores.tolist(), found, strict=False)]
            for _, scores in rankings
        ]
