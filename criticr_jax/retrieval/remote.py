"""A /retrieve server, ours or anyone's, as a `Retriever`. Importing this starts no JAX."""

import asyncio
import collections
import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, Self

import aiohttp
import tenacity

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.retriever import DEFAULT_INSTRUCTION, Hit
from criticr_jax.retrieval import protocol
from criticr_jax.retrieval.loop_thread import LoopThread
from criticr_jax.retrieval.opening import check_url
from criticr_jax.retrieval.replies import parse_hits, without_surrogates

_REQUESTS_AT_ONCE = 64
# So many of the longest queries fit in a body, even at JSON's twelve bytes for an emoji.
_QUERIES_IN_A_REQUEST = 32
# So that all requests at once stay within what our server queues.
_HITS_IN_A_REQUEST = 4096
_HITS_AT_ONCE = _REQUESTS_AT_ONCE * _HITS_IN_A_REQUEST
# Vague, so that two retrievers of one corpus are unlikely to agree on it.
_PROBE, _PROBE_HITS = "who first described how water and light change over time", 3
_BACKOFF = tenacity.wait_exponential(multiplier=0.5, max=30) + tenacity.wait_random(0, 0.5)


class SearchFailed(Exception):
    """The server failed on these queries, and still answers others."""


class _PassingFault(SearchFailed):
    """Worth another try."""


class RemoteIndex:
    """Use it in a `with` block. `seconds` is for one request, and `retries` are further tries."""

    def __init__(self, url: str, *, seconds: float = 600, retries: int = 3) -> None:
        try:
            self.url = check_url(url).removesuffix("/retrieve")
        except ValueError as error:
            raise CriticrError(f"Bad URL for a retriever: {error}.") from None
        self._key, self._seconds, self._retries = protocol.read_key(), seconds, retries
        self._opened: contextlib.ExitStack | None = None
        self._is_ours = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._thread = stack.enter_context(LoopThread())
            self._thread.run(self._connect())
            stack.callback(lambda: self._thread.run(self._session.close()))
            self._fingerprint = self._thread.run(self._identify())
            self._opened = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        opened, self._opened = self._opened, None
        if opened:
            opened.close()

    @property
    def fingerprint(self) -> dict[str, Any]:
        """Our server's is its index's. Another's is a digest of the hits of a fixed query."""
        return self._fingerprint

    def search(
        self, queries: Sequence[str], k: int, instructions: Sequence[str] | None = None
    ) -> list[list[Hit]]:
        """Raises `SearchFailed` if these queries fail, and `CriticrError` if the server is dead."""
        if self._opened is None:
            raise CriticrError("Search inside `with RemoteIndex(url) as index:`.")
        if isinstance(queries, str) or k < 1:
            raise CriticrError("Give search a list of queries, and a k of at least 1.")
        if instructions is None:
            instructions = [""] * len(queries)
        if isinstance(instructions, str) or len(instructions) != len(queries):
            raise CriticrError(f"Give a list of {len(queries)} instructions, one for each query.")
        return self._thread.run(self._search(queries, k, instructions))

    async def _connect(self) -> None:
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=aiohttp.ClientTimeout(self._seconds, sock_connect=30),
            # Shorter than uvicorn's five seconds, so that we never reuse a connection as it closes.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        )

    async def _identify(self) -> dict[str, Any]:
        try:
            (hits,) = await self._retrieve([_PROBE], _PROBE_HITS, "", self._retries)
            if self._is_ours:
                return await self._call("health", None, _parse_health, self._retries)
        except SearchFailed as error:
            raise CriticrError(
                f"The retriever at {self.url} is unreachable or fails a simple query ({error}). "
                "Check the URL, or start one with `criticr serve --index DIR`."
            ) from None
        # Rounding may change the scores and swap near ties, so neither counts.
        found = sorted([hit.id, hit.contents] for hit in hits)
        return {"kind": "remote", "hits_of_fixed_query": fingerprint_values(found)}

    async def _search(
        self, queries: Sequence[str], k: int, instructions: Sequence[str]
    ) -> list[list[Hit]]:
        groups = collections.defaultdict(list)
        for row, instruction in enumerate(instructions):
            groups[instruction or DEFAULT_INSTRUCTION].append(row)
        size = max(1, min(_QUERIES_IN_A_REQUEST, _HITS_IN_A_REQUEST // k))
        requests = collections.deque(
            (instruction, rows[start : start + size])
            for instruction, rows in groups.items()
            for start in range(0, len(rows), size)
        )
        found: dict[int, list[Hit]] = {}

        async def send() -> None:
            while requests:
                instruction, rows = requests.popleft()
                asked = [queries[row] for row in rows]
                hits = await self._retrieve(asked, k, instruction, self._retries)
                found.update(zip(rows, hits, strict=True))

        try:
            async with asyncio.TaskGroup() as senders:
                for _ in range(min(len(requests), _REQUESTS_AT_ONCE, _HITS_AT_ONCE // k + 1)):
                    senders.create_task(send())
        except ExceptionGroup as failures:
            failure = failures.exceptions[0]
            if not isinstance(failure, SearchFailed):
                raise failure from None
            await self._check_alive(failure)
            raise SearchFailed(f"The retriever at {self.url} failed ({failure}).") from None
        return [found[row] for row in range(len(queries))]

    async def _check_alive(self, cause: Exception) -> None:
        try:
            await self._retrieve([_PROBE], 1, "", min(self._retries, 1))
        except SearchFailed:
            raise CriticrError(
                f"The retriever at {self.url} keeps failing ({cause}). "
                "Mend the server and repeat the command."
            ) from None

    async def _retrieve(
        self, queries: list[str], k: int, instruction: str, retries: int
    ) -> list[list[Hit]]:
        # Critic-R's server requires the instruction, and fails unless it is asked for scores.
        body = {
            "queries": list(map(_sendable, queries)),
            "instruction": _sendable(instruction or DEFAULT_INSTRUCTION),
            "topk": k,
            "return_scores": True,
        }
        parse = functools.partial(parse_hits, queries=len(queries), k=k)
        return await self._call("retrieve", body, parse, retries)

    async def _call[Parsed](
        self, route: str, body: object, parse: Callable[[Any], Parsed], retries: int
    ) -> Parsed:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_PassingFault),
            stop=tenacity.stop_after_attempt(retries + 1),
            wait=_BACKOFF,
            reraise=True,
        )
        return await retrying(self._request, route, body, parse)

    async def _request[Parsed](
        self, route: str, body: object, parse: Callable[[Any], Parsed]
    ) -> Parsed:
        try:
            async with self._session.request(
                "POST" if body else "GET", f"{self.url}/{route}", json=body, allow_redirects=False
            ) as response:
                status, text = response.status, (await response.read()).decode(errors="replace")
        except (aiohttp.ClientError, OSError) as error:
            raise _PassingFault(self._quote(f"{type(error).__name__}: {error}")) from None
        if status == 200:
            self._is_ours |= protocol.OWN_HEADER in response.headers
            try:
                return parse(json.loads(text))
            except (ValueError, RecursionError) as error:
                raise _PassingFault(self._quote(f"a malformed reply, {error}: {text}")) from None
        cause = self._quote(f"HTTP {status}: {text}")
        if status in (401, 403):
            raise CriticrError(
                f"The retriever at {self.url} refuses us ({cause}). "
                f"Put its token in {protocol.KEY_VARIABLE}."
            )
        raise (_PassingFault if status in (408, 429) or status >= 500 else SearchFailed)(cause)

    def _quote(self, text: str) -> str:
        if self._key:
            text = text.replace(json.dumps(self._key)[1:-1], "[key]").replace(self._key, "[key]")
        return "".join(c if c.isprintable() else " " for c in text[:300]).strip(" :")


def _sendable(text: str) -> str:
    return without_surrogates(text[: protocol.MOST_CHARACTERS])


def _parse_health(reply: Any) -> dict[str, Any]:
    if not isinstance(reply, dict) or not isinstance(reply.get("index"), dict):
        raise ValueError("it names no index")
    return reply["index"]
