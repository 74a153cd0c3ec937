"""When to save and when to stop. Every host must decide alike, whatever its clock or signals."""

import time

from criticr_jax.data.hosts import Hosts

_SECONDS_BETWEEN_VOTES = 1.0


class Pacer:
    def __init__(self, hosts: Hosts, checkpoint_seconds: float) -> None:
        self._hosts, self._checkpoint_seconds = hosts, checkpoint_seconds
        self._voted_step, self._gap = 0, 1
        self._voted = self._saved = time.monotonic()
        self._signalled = self.stopping = False

    def ask_to_stop(self) -> None:
        self._signalled = True

    def note_save(self) -> None:
        self._saved = time.monotonic()

    def wants_save(self, step: int) -> bool:
        """Call it after every step. It may set `stopping`."""
        if step < self._voted_step + self._gap:
            return False
        now = time.monotonic()
        seconds = min(_SECONDS_BETWEEN_VOTES, self._checkpoint_seconds)
        # A step that was only queued looks instant, so the gap grows slowly.
        gap = min(2 * self._gap, int(self._gap * seconds / max(now - self._voted, 1e-6)))
        own = self._signalled, now - self._saved >= self._checkpoint_seconds, gap
        stops, saves, gaps = zip(*self._hosts.gather(own), strict=True)
        self._voted, self._voted_step, self._gap = now, step, max(1, min(gaps))
        self.stopping = any(stops)
        return self.stopping or any(saves)
