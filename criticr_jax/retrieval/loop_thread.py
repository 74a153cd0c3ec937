"""An event loop in a thread of its own, for callers that are synchronous or have another loop."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from typing import Any, Self

import uvloop


class LoopThread:
    def __enter__(self) -> Self:
        self._loop, self._leave = uvloop.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._leave.set)
        self._thread.join()

    def run[Result](self, work: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            # After Ctrl-C, the work should not go on unseen.
            with contextlib.suppress(RuntimeError):
                future.cancel()

    def _work(self) -> None:
        # On closing, the runner cancels whatever is left.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._leave.wait())
