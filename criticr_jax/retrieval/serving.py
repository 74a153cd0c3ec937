"""`serve`: an index behind Search-R1's /retrieve protocol, from binding the port to stopping."""

import contextlib
import gc
import logging
import socket
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
from aiohttp import web

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import Location
from criticr_jax.data.termination import on_sigterm
from criticr_jax.models.runtime import leave_room_for_llm
from criticr_jax.retrieval.index import Index
from criticr_jax.retrieval.lanes import BATCH_COST, open_lanes
from criticr_jax.retrieval.loop_thread import LoopThread
from criticr_jax.retrieval.protocol import KEY_VARIABLE, read_key
from criticr_jax.retrieval.routes import Routes, is_loopback
from criticr_jax.retrieval.settings import ServeConfig

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_SECONDS_TO_FINISH = 10
# Small, so that full batches are always waiting and the cores stay busy while replies go out.
_CPU_BATCH_SIZE = 64


def serve_index(config: ServeConfig) -> dict[str, Any]:
    """Serves until SIGINT or SIGTERM, and returns what it served."""
    summary: dict[str, Any] = {}
    with contextlib.suppress(KeyboardInterrupt), on_sigterm(_interrupt), _serving(config, summary):
        # Each full collection would walk all of JAX's objects while every client waits.
        gc.freeze()
        try:
            while True:
                # A signal that reaches another thread is handled only when this one wakes.
                time.sleep(0.2)
        finally:
            gc.unfreeze()
    return summary


@contextlib.contextmanager
def serve_in_background(index: Location | str, **settings: Any) -> Iterator[str]:
    """Gives the server's URL once it is ready. Takes `serve`'s settings; the port is a free one."""
    settings = {"index": index, "port": 0} | settings
    with _serving(ServeConfig(**settings), {}) as url:
        yield url


@contextlib.contextmanager
def _serving(config: ServeConfig, summary: dict[str, Any]) -> Iterator[str]:
    key = read_key()
    # Bound first, so that a busy port is found before a long load. Early clients wait.
    with _listen(config, has_key=key is not None) as listener:
        host, port = listener.getsockname()[:2]
        summary["url"] = url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        leave_room_for_llm(on_cpu=False, memory_fraction=None)
        index = Index(config.index, config)
        _warm_up(index, config)
        on_cpu = jax.default_backend() == "cpu"
        batch_size = config.batch_size or (_CPU_BATCH_SIZE if on_cpu else BATCH_COST)
        with open_lanes(index, batch_size) as lanes, LoopThread() as thread:
            routes = Routes(lanes, index.fingerprint, config, key)
            runner = thread.run(_start(routes, listener))
            try:
                logger.info("Serving %s at %s/retrieve", config.index, url)
                yield url
            finally:
                thread.run(runner.cleanup())
                summary |= routes.counts | {"searches": sum(lane.searches for lane in lanes)}


def _listen(config: ServeConfig, *, has_key: bool) -> socket.socket:
    try:
        places = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        raise CriticrError(
            f"The host {config.host} is unknown ({error}). "
            "Give --host an address of this machine, such as 127.0.0.1."
        ) from None
    # IPv4 first, since that is where clients look for localhost.
    family, *_, address = min(places, key=lambda place: place[0] != socket.AF_INET)
    if not has_key and not is_loopback(str(address[0])):
        raise CriticrError(
            f"Serving on {config.host} would open the corpus to other machines. "
            f"Put a secret token in {KEY_VARIABLE}, or leave --host at 127.0.0.1."
        )
    try:
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise CriticrError(
            f"Cannot listen on {config.host}, port {config.port} ({error.strerror}). "
            "Choose a free --port, and a --host that is this machine's."
        ) from None


def _warm_up(index: Index, config: ServeConfig) -> None:
    index.search(["a"], config.k)
    if config.warm_up:
        logger.info("Warming up.")
        index.warm_up()


async def _start(routes: Routes, listener: socket.socket) -> web.AppRunner:
    application = web.Application()
    application.router.add_route("*", "/{path:.*}", routes.handle)
    # aiohttp would log a malformed request's header lines, and one may hold the token.
    silent = logging.Logger(__name__, logging.CRITICAL)
    runner = web.AppRunner(
        application,
        access_log=None,
        logger=silent,
        auto_decompress=False,
        handler_cancellation=True,
        shutdown_timeout=_SECONDS_TO_FINISH,
    )
    await runner.setup()
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    return runner


def _interrupt() -> NoReturn:
    raise KeyboardInterrupt
