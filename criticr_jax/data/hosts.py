"""The processes that run one command together, and how they talk without using a device."""

import dataclasses
import io
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pydantic_core

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.termination import TERMINATED

_POLL_MILLISECONDS = 1000
# Small enough to arrive well within one poll.
_ROUND_BYTES = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hosts:
    """Every process must make the same calls in the same order. A wait has no time limit."""

    index: int = 0
    count: int = 1
    coordinator: str = ""
    store: Any = None
    """The key-value store of JAX's distributed runtime."""
    prefix: str = ""
    _rounds: itertools.count = dataclasses.field(default_factory=itertools.count)

    @property
    def is_leader(self) -> bool:
        return self.index == 0

    def share_of[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.index :: self.count]

    def gather(self, value: Any = None) -> list[Any]:
        """Every process's JSON value, in order. It is also a barrier."""
        return list(map(json.loads, self._exchange(pydantic_core.to_json(value))))

    def on_leader(self, work: Callable[[], Any]) -> Any:
        """Runs `work` once, and gives every process its result as JSON values."""
        return self.gather(work() if self.is_leader else None)[0]

    def gather_arrays(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Each name's arrays from every process, joined in order."""
        if self.count == 1:
            return dict(arrays)
        np.savez(packed := io.BytesIO(), allow_pickle=False, **arrays)
        parts = [np.load(io.BytesIO(part)) for part in self._exchange(packed.getvalue())]
        return {name: np.concatenate([part[name] for part in parts]) for name in arrays}

    def report_failure(self, error: BaseException) -> None:
        """Ends the other processes' waits with this error. A signal stops them likewise."""
        message = (str(error) or repr(error)) if isinstance(error, Exception) else ""
        self.store.key_value_set(f"{self.prefix}/failures/{self.index}", json.dumps(message))

    def reported_failure(self) -> BaseException | None:
        for key, value in self.store.key_value_dir_get(f"{self.prefix}/failures"):
            if message := json.loads(value):
                return PeerError(f"Process {key.rpartition('/')[2]} failed: {message}")
            return SystemExit(TERMINATED)
        return None

    def _exchange(self, message: bytes) -> list[bytes]:
        if self.count == 1:
            return [message]
        size, received = _ROUND_BYTES // self.count, [io.BytesIO() for _ in range(self.count)]
        for start in itertools.count(0, size):
            pieces = self._relay(message[start : start + size])
            for stream, piece in zip(received, pieces, strict=True):
                stream.write(piece)
            if max(map(len, pieces)) < size:
                break
        return [stream.getvalue() for stream in received]

    def _relay(self, piece: bytes) -> list[bytes]:
        """Through the leader, so that requests grow with the hosts and not with their square."""
        number = next(self._rounds)
        folder, framed = f"{self.prefix}/{number}", len(piece).to_bytes(4) + piece
        if self.is_leader:
            others = (self._wait_for(f"{folder}/{index}") for index in range(1, self.count))
            joined = b"".join([framed, *others])
            self.store.key_value_set_bytes(f"{folder}/all", joined)
            # Everyone has begun this round, and so has read the last.
            self.store.key_value_delete(f"{self.prefix}/{number - 1}")
        else:
            self.store.key_value_set_bytes(f"{folder}/{self.index}", framed)
            joined = self._wait_for(f"{folder}/all")
        stream = io.BytesIO(joined)
        return [stream.read(int.from_bytes(stream.read(4))) for _ in range(self.count)]

    def _wait_for(self, key: str) -> bytes:
        while True:
            try:
                return self.store.blocking_key_value_get_bytes(key, _POLL_MILLISECONDS)
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
            if failure := self.reported_failure():
                raise failure


class PeerError(CriticrError):
    """Another process's failure."""


ALONE = Hosts()
