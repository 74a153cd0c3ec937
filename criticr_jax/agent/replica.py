"""One OpenAI-compatible server: a single request to it, and whether it still generates."""

import asyncio
import json
import math
import os
import re
import time
from collections.abc import Mapping
from typing import Any

import aiohttp
import pydantic_core

from criticr_jax.agent.confidence import read_tokens
from criticr_jax.agent.language_model import Completion
from criticr_jax.agent.roles import CallFailed, ContextLimit
from criticr_jax.agent.settings import Connections
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.trajectories import Usage

Body = Mapping[str, Any]

GREETING = [{"role": "user", "content": "Say hello."}]
RAW_GREETING = "1, 2, 3,"

_TOO_LONG = re.compile(
    r"context.(length|size|window)|maximum model length|max_model_len|(prompt|input) is too long",
    re.IGNORECASE,
)
_STOPPED = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")
# No reason at all is taken to be a limit too, so that no closing tag is made up.
_AT_A_LIMIT = ("length", "max_tokens", "model_length", "repetition", "")
_SECONDS_TO_LIST_MODELS = 20
_SECONDS_TO_REST = 10
SECONDS_BEFORE_PROBES = (0, 0.5, 2)


class PassingFault(CallFailed):
    """Worth another try."""


class RateLimited(PassingFault):
    def __init__(self, cause: str, retry_after: str) -> None:
        super().__init__(cause)
        self.seconds = float(retry_after) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after) else 0


class Silent(PassingFault):
    """The server has stopped generating, though it may still accept requests."""


class KeyRefused(CriticrError):
    """No call can succeed."""


class Refused(CallFailed):
    """The server will not take the request as it is."""

    def __init__(self, cause: str, reply: str) -> None:
        super().__init__(cause)
        self.reply = reply


class Replica:
    def __init__(
        self,
        url: str,
        key_variable: str | None,
        session: aiohttp.ClientSession,
        settings: Connections,
    ) -> None:
        self.url, self._session, self._settings = url, session, settings
        self._key_variable, self._key = key_variable, os.environ.get(key_variable or "", "").strip()
        self._headers = {"Content-Type": "application/json"}
        if self._key:
            self._headers["Authorization"] = f"Bearer {self._key}"
        self.running = 0
        self.answered_at = self._failed_at = self._found_dead_at = -math.inf
        self._lived_at = -math.inf
        self._probing = asyncio.Lock()

    @property
    def is_open(self) -> bool:
        """After a failure it rests, then takes one new question at a time until it answers."""
        has_rested = time.monotonic() - self._failed_at > _SECONDS_TO_REST
        return self.answered_at >= self._failed_at or (has_rested and not self.running)

    async def list_models(self) -> dict[str, Any]:
        reply = await self._request("GET", "models", None, _SECONDS_TO_LIST_MODELS)
        try:
            entries = reply if isinstance(reply, list) else reply["data"]
            return {entry["id"]: entry for entry in entries}
        except (LookupError, TypeError):
            raise CallFailed("a malformed list") from None

    async def generate(self, body: Body, usage: Usage) -> Completion:
        half_patience = self._settings.patience_seconds / 2
        self.running += 1
        request = asyncio.create_task(self._generate(body, usage, self._settings.request_seconds))
        try:
            while not request.done():
                since = time.monotonic()
                await asyncio.wait([request], timeout=half_patience)
                if not (
                    request.done() or await self.is_alive(since, body, usage) or request.done()
                ):
                    raise Silent(f"no reply to any request in {2 * half_patience:g} s")
            return request.result()
        except PassingFault:
            self._failed_at = time.monotonic()
            raise
        finally:
            self.running -= 1
            request.cancel()

    async def is_alive(self, since: float, like: Body, usage: Usage) -> bool:
        """Tells a dead server from prompts that it fails on. Its health route cannot."""
        async with self._probing:
            if max(self._lived_at, self._found_dead_at) < since:
                await self._probe(since, _greeting(like), usage)
            return self._lived_at >= since

    async def _probe(self, since: float, body: Body, usage: Usage) -> None:
        patience = self._settings.patience_seconds
        deadline = time.monotonic() + min(patience / 2, self._settings.request_seconds)
        for pause in SECONDS_BEFORE_PROBES:
            await asyncio.sleep(pause)
            if self._lived_at >= since or (now := time.monotonic()) >= deadline:
                break
            usage.retries += 1
            try:
                await self._generate(body, usage, deadline - now)
                break
            except CallFailed as error:
                if isinstance(error, RateLimited) and now - self.answered_at < patience:
                    self._lived_at = now
        if self._lived_at < since:
            self._found_dead_at = self._failed_at = time.monotonic()

    async def _generate(self, body: Body, usage: Usage, seconds: float) -> Completion:
        route = "chat/completions" if "messages" in body else "completions"
        usage.calls += 1
        try:
            completion = _read_reply(await self._request("POST", route, body, seconds), usage)
        except Refused as refusal:
            # This is how OpenAI reports a budget that went wholly on thinking.
            if "model output limit was reached" not in refusal.reply:
                raise
            completion = Completion("", stopped=False, thinking="")
        self.answered_at = self._lived_at = time.monotonic()
        return completion

    async def _request(self, method: str, route: str, body: Body | None, seconds: float) -> Any:
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.request(
                    method,
                    f"{self.url}/{route}",
                    data=body and pydantic_core.to_json(body),
                    headers=self._headers,
                    allow_redirects=False,
                ) as response,
            ):
                status, text = response.status, (await response.read()).decode(errors="replace")
            if status == 200:
                return json.loads(text)
        except (aiohttp.ClientError, TimeoutError, ValueError, RecursionError) as error:
            raise PassingFault(self._redact(f"{type(error).__name__}: {error}")) from None
        cause = self._redact(f"HTTP {status}: {text}")
        # OpenAI forbids log-probabilities, for some models, with a 403.
        if status == 403 and "logprob" in text:
            raise Refused(cause, text)
        if status in (401, 403):
            place = self._key_variable or "a variable, and name that in the arm's settings"
            raise KeyRefused(
                f"The server at {self.url} refuses us (HTTP {status}). Put its key in {place}."
            )
        if status == 429:
            raise RateLimited(cause, response.headers.get("Retry-After", ""))
        if status in (400, 413, 422):
            raise ContextLimit if _TOO_LONG.search(text) else Refused(cause, text)
        raise (PassingFault if status == 408 or status >= 500 else CallFailed)(cause)

    def _redact(self, text: str) -> str:
        return (text.replace(self._key, "[key]") if self._key else text)[:300].strip(" :")


def _greeting(like: Body) -> Body:
    """The same request, with a prompt that no server fails on."""
    short = {
        "prompt": RAW_GREETING,
        "messages": GREETING,
        "max_tokens": 16,
        "max_completion_tokens": 16,
    }
    return {name: short.get(name, value) for name, value in like.items()}


def _read_reply(reply: Any, usage: Usage) -> Completion:
    try:
        written, hides_thinking = _charge(reply.get("usage") or {}, usage)
        choice = reply["choices"][0]
        is_chat, ending = "message" in choice, (choice.get("finish_reason") or "").lower()
        message = choice["message"] if is_chat else {"content": choice["text"] + ""}
        text = message.get("content") or ""
        thinking = message.get("reasoning") or message.get("reasoning_content") or None
        # Encoding rejects what is not text, such as half of a surrogate pair.
        (text + (thinking or "")).encode()
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise PassingFault(f"a malformed reply ({type(error).__name__})") from None
    if ending not in (*_STOPPED, *_AT_A_LIMIT):
        raise PassingFault(f"the server cut the reply off ({ending!r:.60})")
    if is_chat and thinking is None and (hides_thinking or (ending == "length" and not text)):
        thinking = ""
    # Raw text may consist of a stop string alone, which the server drops.
    if not text.strip() and thinking is None and (is_chat or not written):
        raise PassingFault("an empty reply")
    return Completion(text, ending in _STOPPED, thinking, read_tokens(choice.get("logprobs")))


def _charge(counts: Mapping[str, Any], usage: Usage) -> tuple[int, bool]:
    """The new tokens, and whether some went on thinking. Gemini has those in the total alone."""
    read, shown, total = (
        int(counts.get(f"{part}_tokens") or 0) for part in ("prompt", "completion", "total")
    )
    written = max(shown, total - read)
    usage.prompt_tokens += read
    usage.completion_tokens += written
    stated = (counts.get("completion_tokens_details") or {}).get("reasoning_tokens")
    return written, bool(stated) or written > shown
