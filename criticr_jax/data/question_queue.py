"""The questions that one shard has still to run. They wait on disk, so that memory stays flat."""

import array
import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
import pydantic

from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.questions import Question
from criticr_jax.data.trajectories import Trajectory

"""A question to run, or a finished one to probe."""


class QuestionQueue[Work: (Question, Trajectory)]:
    def __init__(
        self, kind: type[Work], questions: Iterable[Work], shard: int = 0, shards: int = 1
    ) -> None:
        self._codec: pydantic.TypeAdapter[Work] = pydantic.TypeAdapter(kind)
        # A copy, since the user's file may change in the days that a run can take.
        self._copy, digests = tempfile.TemporaryFile(), array.array("q")  # noqa: SIM115

        def keeping_own() -> Iterator[object]:
            for number, question in enumerate(questions):
                if number % shards == shard:
                    self._copy.write(self._codec.dump_json(question) + b"\n")
                    digests.append(_digest(question.key))
                yield question.to_row()

        self.fingerprint = fingerprint_values(keeping_own())
        """Of every shard's questions."""
        self._digests = np.sort(digests)
        self._is_done = np.zeros(len(digests), bool)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._copy.close()

    def __len__(self) -> int:
        return len(self._digests)

    def __contains__(self, key: tuple[str, str]) -> bool:
        return self._find(key) is not None

    def strike(self, key: tuple[str, str]) -> None:
        """Marks a question as done."""
        if (place := self._find(key)) is not None:
            self._is_done[place] = True

    def waiting(self) -> Iterator[Work]:
        self._copy.seek(0)
        for line in self._copy:
            question = self._codec.validate_json(line)
            if not self._is_done[self._find(question.key)]:
                yield question

    def _find(self, key: tuple[str, str]) -> int | None:
        place = int(self._digests.searchsorted(digest := _digest(key)))
        return place if place < len(self) and self._digests[place] == digest else None


def _digest(key: tuple[str, str]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), signed=True)
