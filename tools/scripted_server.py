"""Serves `agent_script` as an LLM and a retriever: at once, at a simulated cost, or by vLLM."""

import asyncio
import collections
import contextlib
import json
import multiprocessing
import re
import socket
import urllib.request
import uuid
from collections.abc import Iterator

import agent_script
import aiohttp
from aiohttp import web
from simulated_engine import SimulatedEngine

SECONDS_PER_SEARCH = 0.02
_WORD = f"( ({'|'.join(agent_script.WORDS)}))"
_split = re.compile(agent_script.TOKEN).findall


@contextlib.contextmanager
def serving(script: agent_script.Script, model: str, backend: str) -> Iterator[str]:
    """In a process of its own. `backend` is instant, simulated, or the /v1 URL of a vLLM."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        arguments = listener, script, model, backend
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        process.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            read_log(url)
            yield url
        finally:
            process.kill()
            process.join()


def read_log(url: str) -> dict:
    with urllib.request.urlopen(f"{url}/log", timeout=60) as reply:
        return json.load(reply)


class _Server:
    def __init__(self, script: agent_script.Script, model: str, backend: str) -> None:
        self._script, self._model, self._backend = script, model, backend
        self._engine, self._log = SimulatedEngine(), collections.Counter()
        self._session: aiohttp.ClientSession | None = None
        # Keeps one side of a contest from finding the other's prompts in vLLM's cache.
        self._salt = uuid.uuid4().hex

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": self._model, "max_model_len": 8192}]})

    async def log(self, _: web.Request) -> web.Response:
        return web.json_response(self._log | {"prefilled_tokens": self._engine.prefilled})

    async def retrieve(self, request: web.Request) -> web.Response:
        body = await request.json()
        await asyncio.sleep(0 if self._backend == "instant" else SECONDS_PER_SEARCH)
        return web.json_response(
            {"result": [self._script.hits(query, body["topk"]) for query in body["queries"]]}
        )

    async def generate(self, request: web.Request) -> web.Response:
        body = await request.json()
        prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        if self._backend in ("instant", "simulated"):
            text, usage = await self._recite(prompt, body)
        else:
            text, usage = await self._force(prompt, body, request.path.removeprefix("/v1"))
        self._log.update(usage, calls=1)
        choice = {"message": {"content": text}} if "messages" in body else {"text": text}
        return web.json_response({"choices": [choice | {"finish_reason": "stop"}], "usage": usage})

    async def _recite(self, prompt: str, body: dict) -> tuple[str, dict]:
        whole = self._script.reply(prompt)
        ends = [whole.find(stop) + len(stop) for stop in body.get("stop", ()) if stop in whole]
        text = whole[: min(ends, default=None)]
        if self._backend == "instant":
            return text, {"prompt_tokens": prompt.count(" "), "completion_tokens": text.count(" ")}
        # With no stop string, a model also writes the token that ends the sequence.
        read, written = _split(prompt), _split(text) + ["<end>"] * (not ends)
        await self._engine.generate(read, written)
        return text, {"prompt_tokens": len(read), "completion_tokens": len(written)}

    async def _force(self, prompt: str, body: dict, route: str) -> tuple[str, dict]:
        """The model chooses the words, within the script's tags, verdict and lengths."""
        parts, written = self._script.plan(prompt)
        regex = "".join(
            f"{re.escape(p.opening)}{_WORD}{{{_coarse(p.words)}}}{re.escape(p.closing)}"
            for p in (parts[1:] if written else parts)
        )
        if written:
            regex = re.escape(parts[0].closing.removeprefix(written[written.index("</") :])) + regex
        self._session = self._session or aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(),
            connector=aiohttp.TCPConnector(force_close=True, limit=0),
        )
        forced = {"structured_outputs": {"regex": regex.replace("\\\n", r"\n")}}
        async with self._session.post(
            self._backend + route, json=body | forced | {"cache_salt": self._salt}
        ) as response:
            response.raise_for_status()
            reply = await response.json()
        choice = reply["choices"][0]
        text = choice["text"] if "text" in choice else choice["message"]["content"]
        # Put in here, since a grammar of its own for every request would be slow to compile.
        text = text.replace(parts[-1].closing, parts[-1].ending + parts[-1].closing)
        return text, {name: reply["usage"][name] for name in ("prompt_tokens", "completion_tokens")}


def _coarse(words: int) -> int:
    """Few distinct lengths make few grammars."""
    step = 4 if words < 20 else 20
    return max(step, step * round(words / step))


def _serve(listener: socket.socket, *arguments) -> None:
    server, application = _Server(*arguments), web.Application()
    application.add_routes(
        [
            web.get("/v1/models", server.models),
            web.get("/log", server.log),
            web.post("/retrieve", server.retrieve),
            web.post("/v1/completions", server.generate),
            web.post("/v1/chat/completions", server.generate),
        ]
    )
    web.run_app(application, sock=listener, backlog=4096, access_log=None, print=None)
