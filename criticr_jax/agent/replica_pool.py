"""Spreads questions over the servers of one model, tries calls again, and stops if all are dead."""

import asyncio
import random
import time
from collections.abc import Sequence

from criticr_jax.agent.language_model import Call, Completion
from criticr_jax.agent.replica import Body, PassingFault, RateLimited, Replica, Silent
from criticr_jax.agent.settings import Connections
from criticr_jax.data.errors import CriticrError

FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15


class ReplicaPool:
    def __init__(self, replicas: Sequence[Replica], settings: Connections) -> None:
        self._replicas, self._settings = replicas, settings

    async def generate(self, body: Body, call: Call) -> Completion:
        settings, began = self._settings, time.monotonic()
        # Each further server deserves a try of its own.
        tries_left = settings.retries + len(self._replicas)
        failed: list[Replica] = []
        while True:
            replica, since = self._choose(call, failed), time.monotonic()
            try:
                return await replica.generate(body, call.usage)
            except PassingFault as fault:
                failed.append(replica)
                if isinstance(fault, Silent):
                    await self.require_life(
                        since + settings.patience_seconds / 2, body, call, fault
                    )
                tries_left -= not (isinstance(fault, RateLimited) and self._is_worth_waiting(began))
                if not tries_left:
                    raise
                if not any(other.is_open and other not in failed for other in self._replicas):
                    await asyncio.sleep(_pause(fault, len(failed), settings.patience_seconds))
            call.usage.retries += 1

    def _is_worth_waiting(self, began: float) -> bool:
        """Being told to slow down is no fault, as long as someone is being served."""
        now, settings = time.monotonic(), self._settings
        silence = now - max(began, *(replica.answered_at for replica in self._replicas))
        return silence < settings.patience_seconds and now - began < settings.request_seconds

    def _choose(self, call: Call, failed: Sequence[Replica]) -> Replica:
        """A question stays on its server, whose prefix cache holds its transcript."""
        home = call.episode.notes.get(self)
        if home is None or failed or not home.is_open:
            home = min(self._replicas, key=lambda r: (not r.is_open, failed.count(r), r.running))
            call.episode.notes[self] = home
        return home

    async def require_life(self, since: float, body: Body, call: Call, cause: Exception) -> None:
        """Stops the run unless a server has answered since then, or answers a trivial request."""
        if any(replica.answered_at >= since for replica in self._replicas):
            return
        checks = [replica.is_alive(since, body, call.usage) for replica in self._replicas]
        if not any(await asyncio.gather(*checks)):
            slow = " If it is only slow, raise --patience-seconds." * isinstance(cause, Silent)
            raise CriticrError(
                f"The server at {', '.join(replica.url for replica in self._replicas)} keeps "
                f"failing ({cause}). Finished questions are saved: mend the server and repeat the "
                f"command.{slow}"
            ) from None


def _pause(fault: PassingFault, failures: int, longest_asked: float) -> float:
    asked = min(fault.seconds, longest_asked) if isinstance(fault, RateLimited) else 0
    doubled = min(FIRST_PAUSE * 2 ** min(failures - 1, 10), _LONGEST_PAUSE)
    return asked + doubled * random.uniform(1, 2)
