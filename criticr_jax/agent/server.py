"""OpenAI-compatible servers as a back end."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import aiohttp

from criticr_jax.agent.dialect import Dialect
from criticr_jax.agent.language_model import Call, Completion, LanguageModel, Sampling
from criticr_jax.agent.prompt_format import Messages, PromptFormat
from criticr_jax.agent.replica import GREETING, KeyRefused, PassingFault, Refused, Replica
from criticr_jax.agent.replica_pool import ReplicaPool
from criticr_jax.agent.roles import CallFailed, Episode
from criticr_jax.agent.settings import Connections, Endpoint
from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.data.trajectories import Transcript

_SECONDS_TO_WAIT_FOR_THE_FIRST_CALL = 5


class ServedModel(LanguageModel):
    def __init__(
        self, endpoint: Endpoint, pool: ReplicaPool, entries: Sequence[Mapping[str, Any]]
    ) -> None:
        """`entries` are the servers' listings of the model; empty ones where it is not listed."""
        # Hosted servers list no context length.
        limit = min(filter(None, (entry.get("max_model_len") for entry in entries)), default=None)
        if limit and endpoint.output_tokens >= limit:
            raise CriticrError(
                f"{endpoint.model} at {endpoint.urls[0]} has a context of {limit} tokens, and "
                f"{endpoint.role}_tokens is {endpoint.output_tokens}. "
                f"Lower --{endpoint.role}-tokens, or raise the server's --max-model-len."
            )
        super().__init__(endpoint, _find_format(endpoint, entries[0], is_hosted=not limit), limit)
        is_vllm = bool(limit) and entries[0].get("owned_by", "vllm") == "vllm"
        self._pool, self._dialect, self._is_listed = pool, Dialect(is_vllm), all(entries)
        self._is_agreed, self._agreeing, self._gives_logprobs = False, asyncio.Lock(), True

    async def check(self) -> None:
        if self.endpoint.chats and not self._is_listed:
            call = Call(Episode("", Transcript()), "judge")
            with contextlib.suppress(CallFailed):
                await self._send(
                    {"messages": GREETING}, Sampling(max_tokens=16, temperature=0), call
                )

    @property
    def takes_temperature(self) -> bool:
        return "temperature" not in self._dialect.refused

    async def _chat(
        self, messages: Messages, prompt: str, sampling: Sampling, call: Call
    ) -> Completion:
        return await self._send({"messages": messages}, sampling, call)

    async def _complete(self, prompt: str, sampling: Sampling, call: Call) -> Completion:
        # The prompt already has any BOS token.
        return await self._send({"prompt": prompt, "add_special_tokens": False}, sampling, call)

    async def _send(self, request: dict[str, Any], sampling: Sampling, call: Call) -> Completion:
        request = {**self.endpoint.options, "model": self.endpoint.model, **request}
        async with contextlib.AsyncExitStack() as turn:
            # One call finds the dialect, so that a hosted server does not refuse hundreds.
            if not (self._is_agreed or self._dialect.is_vllm):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_SECONDS_TO_WAIT_FOR_THE_FIRST_CALL):
                        await turn.enter_async_context(self._agreeing)
            if not self._is_agreed:
                return await self._generate(request, sampling, call)
        return await self._generate(request, sampling, call)

    async def _generate(
        self, request: dict[str, Any], sampling: Sampling, call: Call
    ) -> Completion:
        """Until a call has succeeded, a refusal is tried again with fewer fields."""
        dialect, negotiates = self._dialect, not self._is_agreed
        plain = dataclasses.replace(sampling, log_probabilities=False)
        asked = sampling if self._gives_logprobs else plain
        while True:
            body = dialect.body(request, asked)
            try:
                completion = await self._pool.generate(body, call)
                break
            except CallFailed as error:
                refusal = error.reply if isinstance(error, Refused) else None
                plainer = negotiates and refusal is not None and dialect.plainer(body, refusal)
                if asked != plain and refusal is not None and ("logprob" in refusal or not plainer):
                    asked, plainer = plain, dialect
                if not plainer:
                    await self._pool.require_life(time.monotonic(), body, call, error)
                    raise
                dialect, call.usage.retries = plainer, call.usage.retries + 1
        if asked != sampling:
            self._gives_logprobs = False
            self._adapt("refuses to give log-probabilities, so its probes have no confidence")
        if not self._is_agreed:
            self._dialect, self._is_agreed = dialect, True
            if refused := ", ".join(dialect.refused):
                self._adapt(f"is sent none of these, which it refused: {refused}")
            if not self.takes_temperature:
                self._adapt("samples at its own temperature")
        return completion


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint, settings: Connections) -> AsyncIterator[ServedModel]:
    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(sock_connect=30),
        # Shorter than vLLM's five seconds, so that we never reuse a connection as it closes.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        replicas = [
            Replica(url, settings.key_variable(url), session, settings) for url in endpoint.urls
        ]
        entries = [await _describe(replica, endpoint) for replica in replicas]
        yield ServedModel(endpoint, ReplicaPool(replicas, settings), entries)


async def _describe(replica: Replica, endpoint: Endpoint) -> dict[str, Any]:
    """The server's entry for a model. vLLM's has its context length and real name."""
    model = endpoint.model
    try:
        served = await replica.list_models()
    except (CallFailed, KeyRefused) as error:
        # Some hosted APIs have no list, or take another kind of key for it.
        if endpoint.chats and not isinstance(error, PassingFault):
            return {}
        if isinstance(error, KeyRefused):
            raise
        raise CriticrError(
            f"The server at {replica.url} is unreachable or lists no models ({error}). "
            f"Start it with `vllm serve {model}`, and check that the URL ends in /v1."
        ) from None
    # A hosted server also answers to aliases that it does not list.
    if model not in served and any("max_model_len" in entry for entry in served.values()):
        raise CriticrError(
            f"The server at {replica.url} does not serve {model}. Name one of: {name_some(served)}."
        )
    return served.get(model, {})


def _find_format(
    endpoint: Endpoint, entry: Mapping[str, Any], *, is_hosted: bool
) -> PromptFormat | None:
    """A chat server applies the template and checks the length itself, so it can do without."""
    if endpoint.chats and is_hosted and not endpoint.tokenizer:
        return None
    try:
        name = endpoint.tokenizer or entry.get("root") or endpoint.model
        return PromptFormat(name, endpoint.template_options)
    except CriticrError:
        if endpoint.chats and not endpoint.tokenizer:
            return None
        raise
