"""Asks each LLM server for a few tokens. One that has hung still lists its models."""

import dataclasses
from collections.abc import Iterator

from criticr_jax.agent.engine import require_vllm
from criticr_jax.agent.language_model import Call, Sampling
from criticr_jax.agent.replica import GREETING, RAW_GREETING
from criticr_jax.agent.roles import CallFailed, ContextLimit, Episode
from criticr_jax.agent.server import connect
from criticr_jax.agent.settings import AgentSettings, Endpoint
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.trajectories import Transcript


def each_server(settings: AgentSettings) -> Iterator[Endpoint]:
    for endpoint in settings.endpoints.values():
        each: list[tuple[str, ...]] = [(url,) for url in endpoint.urls] or [()]
        yield from (dataclasses.replace(endpoint, urls=urls) for urls in each)


async def greet(endpoint: Endpoint, settings: AgentSettings) -> str:
    if not endpoint.urls:
        require_vllm(endpoint.model)
        return f"{endpoint.model} would be loaded into an offline engine"
    sampling, call = (
        Sampling(max_tokens=16, temperature=0),
        Call(Episode("", Transcript()), "judge"),
    )
    async with connect(endpoint, settings) as model:
        try:
            if endpoint.chats:
                await model.chat(GREETING, sampling, call)
            else:
                await model.complete(RAW_GREETING, sampling, call)
        except (CallFailed, ContextLimit) as error:
            raise CriticrError(
                f"The server at {endpoint.urls[0]} does not generate ({error}). Check its log."
            ) from None
    return f"{endpoint.model} answers at {endpoint.urls[0]}"
