"""Lets many questions share calls to a function that works best on batches."""

import asyncio
import collections
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor


class Batcher[Item, Result]:
    """Runs the function in a thread on whatever is waiting when that thread comes free."""

    def __init__(
        self,
        function: Callable[[list[Item]], Sequence[Result]],
        executor: Executor | None = None,
        *,
        cost: Callable[[Item], float] = lambda _: 1,
        most_cost: float = math.inf,
        threads: int = 1,
    ) -> None:
        """A batch ends with the item that brings its cost to `most_cost`.

        Up to `threads` batches run at once.
        """
        self._function, self._executor = function, executor
        self._cost, self._most_cost, self._threads = cost, most_cost, threads
        self._waiting: collections.deque[tuple[Item, asyncio.Future[Result]]] = collections.deque()
        self._workers: list[asyncio.Task[None]] = []

    def __call__(self, item: Item) -> asyncio.Future[Result]:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        self._workers = [worker for worker in self._workers if not worker.done()]
        if len(self._workers) < self._threads:
            self._workers.append(asyncio.create_task(self._work()))
        return future

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            # Batchers may share one thread; the batch goes on growing until it is free.
            await loop.run_in_executor(self._executor, lambda: None)
            if not (batch := self._take()):
                continue
            items, futures = zip(*batch, strict=True)
            try:
                results = await loop.run_in_executor(self._executor, self._function, list(items))
                for future, result in zip(futures, results, strict=True):
                    if not future.done():
                        future.set_result(result)
            except Exception as error:
                for future in futures:
                    if not future.done():
                        future.set_exception(error)

    def _take(self) -> list[tuple[Item, asyncio.Future[Result]]]:
        batch, cost = [], 0.0
        while self._waiting and cost < self._most_cost:
            item, future = self._waiting.popleft()
            if not future.cancelled():
                batch.append((item, future))
                cost += self._cost(item)
        return batch
