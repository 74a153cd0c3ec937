"""The time that a continuously batching LLM server takes. Every client is charged alike.

The constants are a rough 7B model on one H100: each step reads 15 GB of weights and 57 kB for each
token of context at 2.5 TB/s, and computes 14 GFLOP for each new token at 470 TFLOP/s.
"""

import asyncio
import collections
import dataclasses
import time

SECONDS_PER_STEP = 6e-3
SECONDS_PER_TOKEN = 3e-5
"""For each token that a step decodes or prefills."""
SECONDS_PER_CONTEXT_TOKEN = 2.3e-8
SEQUENCES_PER_STEP = 128
TOKENS_PER_STEP = 8192
BLOCK_TOKENS = 16
CACHED_BLOCKS = 60_000


@dataclasses.dataclass
class _Sequence:
    blocks: list[int]
    prompt: int
    total: int
    finished: asyncio.Future
    computed: int = 0


class SimulatedEngine:
    def __init__(self) -> None:
        self.prefilled = 0
        self._waiting: collections.deque[_Sequence] = collections.deque()
        self._cache: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._stepping: asyncio.Task | None = None

    async def generate(self, prompt: list[str], output: list[str]) -> None:
        tokens, blocks = prompt + output, [0]
        for start in range(0, len(tokens) - BLOCK_TOKENS, BLOCK_TOKENS):
            blocks.append(hash((blocks[-1], *tokens[start : start + BLOCK_TOKENS])))
        finished = asyncio.get_running_loop().create_future()
        # The last token is never read back.
        self._waiting.append(_Sequence(blocks[1:], len(prompt), len(tokens) - 1, finished))
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())
        await finished

    async def _step_until_idle(self) -> None:
        running, clock = [], time.monotonic()
        while running or self._waiting:
            tokens = sum(self._advance(s, 1) for s in running if s.computed >= s.prompt)
            for sequence in running:
                tokens += self._prefill(sequence, TOKENS_PER_STEP - tokens)
            while self._waiting and len(running) < SEQUENCES_PER_STEP and tokens < TOKENS_PER_STEP:
                running.append(sequence := self._waiting.popleft())
                self._look_up(sequence)
                tokens += self._prefill(sequence, TOKENS_PER_STEP - tokens)
            clock += SECONDS_PER_STEP + SECONDS_PER_TOKEN * tokens
            clock += SECONDS_PER_CONTEXT_TOKEN * sum(sequence.computed for sequence in running)
            # To a clock of its own, so that a late wake-up is made up for.
            await asyncio.sleep(clock - time.monotonic())
            for sequence in running:
                if sequence.computed >= sequence.total:
                    sequence.finished.set_result(None)
            running = [sequence for sequence in running if sequence.computed < sequence.total]

    def _look_up(self, sequence: _Sequence) -> None:
        for block in sequence.blocks[: (sequence.prompt - 1) // BLOCK_TOKENS]:
            if block not in self._cache:
                break
            self._cache.move_to_end(block)
            sequence.computed += BLOCK_TOKENS

    def _prefill(self, sequence: _Sequence, room: int) -> int:
        count = max(0, min(room, sequence.prompt - sequence.computed))
        self.prefilled += count
        return count and self._advance(sequence, count)

    def _advance(self, sequence: _Sequence, count: int) -> int:
        first, sequence.computed = sequence.computed // BLOCK_TOKENS, sequence.computed + count
        for block in sequence.blocks[first : sequence.computed // BLOCK_TOKENS]:
            self._cache[block] = None
            if len(self._cache) > CACHED_BLOCKS:
                self._cache.popitem(last=False)
        return count
