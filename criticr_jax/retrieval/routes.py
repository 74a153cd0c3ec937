"""The server's routes: who may ask, what they may ask for, and how much may wait."""

import asyncio
import bisect
import contextlib
import hmac
import ipaddress
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pydantic
from aiohttp import web

from criticr_jax.retrieval import protocol
from criticr_jax.retrieval.lanes import LANE_DEPTHS, Lane
from criticr_jax.retrieval.settings import ServeConfig

logger = logging.getLogger(__name__)

_MOST_WAITING_BYTES = 16 * protocol.MOST_BODY_BYTES
_MOST_WAITING_HITS = 2 * protocol.MOST_HITS_IN_ALL
# What a request and a query take beyond their text, counted so that many small ones are bounded.
_BYTES_PER_REQUEST, _FEWEST_HITS_PER_QUERY = 2**15, 8
_SECONDS_TO_TRANSFER = 120
_EXAMPLE = '{"queries": ["who wrote Emma"], "topk": 3, "return_scores": true}'
_HEADERS = {"Content-Type": "application/json", protocol.OWN_HEADER: "1"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_LIMITS = {
    "body_bytes": protocol.MOST_BODY_BYTES,
    "queries": protocol.MOST_QUERIES,
    "topk": protocol.MOST_HITS,
    "hits": protocol.MOST_HITS_IN_ALL,
    "characters": protocol.MOST_CHARACTERS,
}


class _Asked(pydantic.BaseModel):
    """Its parser refuses deep nesting and lone surrogates. Other fields are ignored."""

    queries: list[str] = pydantic.Field(fail_fast=True)
    topk: int | None = pydantic.Field(default=None, ge=0, le=protocol.MOST_HITS)
    return_scores: bool = False
    instruction: str | None = None


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class _Room:
    """An amount that requests take from while they last."""

    def __init__(self, size: int) -> None:
        self._free = size

    def take(self, amount: int, held: contextlib.ExitStack) -> None:
        if amount > self._free:
            raise _Refusal(503, "The server's queue is full. Repeat the request in a moment.")
        self._free -= amount
        held.callback(self._give_back, amount)

    def _give_back(self, amount: int) -> None:
        self._free += amount


class Routes:
    def __init__(
        self,
        lanes: Sequence[Lane],
        fingerprint: Mapping[str, Any],
        config: ServeConfig,
        key: str | None,
    ) -> None:
        self._lanes, self._fingerprint, self._config, self._key = lanes, fingerprint, config, key
        self._bytes = _Room(_MOST_WAITING_BYTES)
        # One for each lane, so that deep searches cannot crowd out shallow ones.
        self._hits = [_Room(_MOST_WAITING_HITS) for _ in lanes]
        self.counts = {"requests": 0, "queries": 0, "refused": 0, "failed": 0}

    async def handle(self, request: web.Request) -> web.Response:
        try:
            self._check_host(request)
            route = request.method, request.path.rstrip("/")
            if route in (("GET", "/health"), ("HEAD", "/health")):
                details = {"index": self._fingerprint, "topk": self._config.k, "limits": _LIMITS}
                return _reply(200, {"status": "ok"} | (details if self._admits(request) else {}))
            if not self._admits(request):
                raise _Refusal(
                    401,
                    "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN` "
                    f"with the server's {protocol.KEY_VARIABLE}.",
                )
            if route != ("POST", "/retrieve"):
                raise _Refusal(404, "There is no such route. Use POST /retrieve or GET /health.")
            with contextlib.ExitStack() as held:
                return await self._retrieve(request, held)
        except _Refusal as refusal:
            self.counts["failed" if refusal.status == 500 else "refused"] += 1
            return _reply(refusal.status, {"error": refusal.message})

    def _check_host(self, request: web.Request) -> None:
        """A web page can point its own name at loopback, but cannot change the Host header."""
        if self._key:
            return
        host = request.headers.get("Host", "localhost").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if name not in ("localhost", self._config.host.lower()) and not is_loopback(name):
            raise _Refusal(
                403,
                "Without a token, only loopback names are served. Use localhost in the URL, "
                f"or start the server with {protocol.KEY_VARIABLE} set.",
            )

    def _admits(self, request: web.Request) -> bool:
        if not self._key:
            return True
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given = token.strip().encode(errors="surrogateescape")
        return hmac.compare_digest(given, self._key.encode()) and scheme.lower() == "bearer"

    async def _retrieve(self, request: web.Request, held: contextlib.ExitStack) -> web.Response:
        asked = _parse(await self._read(request, held))
        count, k = len(asked.queries), asked.topk or self._config.k
        if count > protocol.MOST_QUERIES or count * k > protocol.MOST_HITS_IN_ALL:
            raise _Refusal(
                413,
                f"{count} queries with topk {k} are too many: the limits are "
                f"{protocol.MOST_QUERIES} queries and {protocol.MOST_HITS_IN_ALL} hits in all. "
                "Split the request.",
            )
        lane = bisect.bisect_left(LANE_DEPTHS, k)
        self._hits[lane].take(count * max(k, _FEWEST_HITS_PER_QUERY), held)
        queries = [query[: protocol.MOST_CHARACTERS] for query in asked.queries]
        instruction = (asked.instruction or "")[: protocol.MOST_CHARACTERS]
        try:
            parts = await self._lanes[lane].search(queries, k, instruction, asked.return_scores)
        except Exception as error:
            # The cause may name local paths, so it stays in the log.
            logger.error("A search failed: %s: %s", type(error).__name__, error)
            raise _Refusal(500, "The search failed. The server's log has the cause.") from None
        self.counts["requests"] += 1
        self.counts["queries"] += count
        response = web.Response(body=b'{"result":[%b]}' % b",".join(parts), headers=_HEADERS)
        if sum(map(len, parts)) < _BYTES_PER_REQUEST:
            return response
        del parts
        # Sent here, so that a large reply counts against the queue until its client has taken it.
        with _dropping_if_stalled(request):
            async with asyncio.timeout(_SECONDS_TO_TRANSFER):
                await response.prepare(request)
                await response.write_eof()
        return response

    async def _read(self, request: web.Request, held: contextlib.ExitStack) -> bytearray:
        self._bytes.take(_BYTES_PER_REQUEST, held)
        body, stated = bytearray(), request.content_length or 0
        try:
            async with asyncio.timeout(None if request.content.is_eof() else _SECONDS_TO_TRANSFER):
                while max(stated, len(body)) <= protocol.MOST_BODY_BYTES:
                    if not (chunk := await request.content.readany()):
                        return body
                    self._bytes.take(len(chunk), held)
                    body += chunk
        except TimeoutError:
            raise _Refusal(408, "The body came too slowly. Repeat the request.") from None
        raise _Refusal(
            413, f"The body is over {protocol.MOST_BODY_BYTES} bytes. Split the request."
        )


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


@contextlib.contextmanager
def _dropping_if_stalled(request: web.Request) -> Iterator[None]:
    try:
        yield
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()


def _parse(body: bytearray) -> _Asked:
    try:
        return _Asked.model_validate_json(body)
    except pydantic.ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = ".".join(map(str, fault["loc"])) or "body"
        raise _Refusal(400, f"Bad {place}: {fault['msg']}. Send JSON like {_EXAMPLE}.") from None


def _reply(status: int, body: Mapping[str, Any]) -> web.Response:
    headers = _HEADERS | _ERROR_HEADERS.get(status, {})
    return web.Response(status=status, body=json.dumps(body).encode(), headers=headers)
