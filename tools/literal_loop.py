"""Critic-R-Zero as its paper states it, with the product's prompts and none of its logic.

Every trace is thrown away, and every verdict has its reason.
"""

import asyncio
import dataclasses
import itertools
import re
from collections.abc import Iterator

import aiohttp

from criticr_jax.agent import prompts
from criticr_jax.data.retriever import DEFAULT_INSTRUCTION

_REFINEMENTS, _MOST_SEARCHES = 2, 10


@dataclasses.dataclass
class Run:
    question: str
    transcript: str
    searches: int = 0
    query: str | None = None
    instruction: str = ""
    passages: str = ""

    @property
    def evidence(self) -> str:
        return f"\n\n<information>{self.passages}</information>\n\n"


class LiteralLoop:
    def __init__(self, session: aiohttp.ClientSession, url: str, model: str) -> None:
        self._session, self._url, self._model = session, url, model

    async def in_batches(self, waiting: Iterator[Run], size: int, *, refill: bool) -> None:
        """Each kind of call is made for the whole batch, and awaited, before the next kind."""
        batch: list[Run] = []
        while True:
            if refill or not batch:
                batch += itertools.islice(waiting, size - len(batch))
            if not batch:
                return
            await asyncio.gather(*map(self._take_turn, batch))
            batch = [run for run in batch if run.query and run.searches <= _MOST_SEARCHES]
            await self._search(batch)

    async def _take_turn(self, run: Run) -> None:
        text = await self._complete(run.transcript, 2048, "</search>", "</answer>")
        run.transcript += text
        run.query, run.instruction = _tagged(text, "search"), DEFAULT_INSTRUCTION
        run.searches += 1

    async def _search(self, batch: list[Run]) -> None:
        unsettled = batch
        for attempt in range(_REFINEMENTS + 1):
            await asyncio.gather(*map(self._retrieve, unsettled))
            traces = await asyncio.gather(*map(self._speculate, unsettled))
            replies = await asyncio.gather(*map(self._judge, unsettled, traces))
            rejected = [
                (run, _tagged(reply, "reason"))
                for run, reply in zip(unsettled, replies, strict=True)
                if _tagged(reply, "satisfactory") == "no" and attempt < _REFINEMENTS
            ]
            await asyncio.gather(*itertools.starmap(self._refine, rejected))
            unsettled = [run for run, _ in rejected]
        for run in batch:
            run.transcript += run.evidence

    async def _retrieve(self, run: Run) -> None:
        request = {"queries": [run.query], "instruction": run.instruction, "topk": 1}
        ((hit,),) = (await self._post("retrieve", request))["result"]
        title, _, text = hit["document"]["contents"].partition("\n")
        run.passages = f"Doc 1(Title: {title}) {text}"

    async def _speculate(self, run: Run) -> str:
        text = await self._complete(run.transcript + run.evidence, 1024, "</think>")
        return _tagged(text, "think")

    async def _judge(self, run: Run, trace: str) -> str:
        return await self._chat(
            (prompts.JUDGE + prompts.JUDGE_TRACE).format(**vars(run), trace=trace)
        )

    async def _refine(self, run: Run, reason: str) -> None:
        reply = await self._chat(prompts.REFINER.format(**vars(run), reason=reason))
        run.query, run.instruction = _tagged(reply, "query"), _tagged(reply, "instruction")

    async def _complete(self, prompt: str, tokens: int, *stop: str) -> str:
        request = {"prompt": prompt, "max_tokens": tokens, "stop": stop}
        request |= {"include_stop_str_in_output": True, "add_special_tokens": False}
        return (await self._post("v1/completions", request))["choices"][0]["text"]

    async def _chat(self, message: str) -> str:
        request = {"messages": [{"role": "user", "content": message}], "max_tokens": 512}
        return (await self._post("v1/chat/completions", request))["choices"][0]["message"][
            "content"
        ]

    async def _post(self, route: str, request: dict) -> dict:
        body = {"model": self._model, "temperature": 0} | request
        async with self._session.post(f"{self._url}/{route}", json=body) as response:
            response.raise_for_status()
            return await response.json()


async def run_literally(
    runs: list[Run], url: str, model: str, concurrency: int, style: str
) -> None:
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout()
    ) as session:
        loop, waiting = LiteralLoop(session, url, model), iter(runs)
        if style == "unbatched":
            await asyncio.gather(
                *(loop.in_batches(waiting, 1, refill=False) for _ in range(concurrency))
            )
        else:
            await loop.in_batches(waiting, concurrency, refill=style == "refilled")


def _tagged(text: str, tag: str) -> str | None:
    found = re.findall(f"<{tag}>(.*?)</{tag}>", text, re.DOTALL)
    return found[-1].strip() if found else None
