"""Builds the reasoner and critic that the settings name, with one engine where they are one."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from criticr_jax.agent.critic import LlmCritic, critic_templates
from criticr_jax.agent.engine import Engine, EngineModel, require_vllm, start_engine, visible_gpus
from criticr_jax.agent.engine_placement import place_engines
from criticr_jax.agent.language_model import FIXED_SAMPLING, LanguageModel
from criticr_jax.agent.prompt_format import PromptFormat
from criticr_jax.agent.reasoner import LlmReasoner, reasoner_template
from criticr_jax.agent.roles import Critic, Reasoner
from criticr_jax.agent.serialization import serialize_agent_settings
from criticr_jax.agent.server import connect
from criticr_jax.agent.settings import BUILTIN, AgentSettings, Endpoint
from criticr_jax.models.settings import ComputeSettings


@dataclasses.dataclass(frozen=True)
class Cast:
    reasoner: Reasoner
    critic: Critic | None
    models: Sequence[LanguageModel]

    @property
    def adaptations(self) -> list[str]:
        return [note for model in self.models for note in model.adaptations]


def describe_agent(settings: AgentSettings) -> dict[str, Any]:
    """Everything about the agent that decides a trajectory."""
    described = serialize_agent_settings(settings)
    if settings.endpoints:
        described["sampling"] = FIXED_SAMPLING
        described["prompts"] = {"reasoner": reasoner_template(settings)} | critic_templates(
            settings
        )
    return described


async def check_agent(settings: AgentSettings) -> None:
    """Raises whatever can be known about the LLMs without starting an engine."""
    describe_agent(settings)
    async with open_models(settings, start_engines=False) as models:
        for model in models.values():
            await model.check()


@contextlib.asynccontextmanager
async def open_agent(
    settings: AgentSettings, compute_settings: ComputeSettings, executor: Executor
) -> AsyncIterator[Cast]:
    """`compute_settings` and `executor` are for the built-in agent's models."""
    async with open_models(settings, start_engines=True) as models:
        reasoner: Reasoner
        critic: Critic | None = None
        if settings.uses_builtin:
            from criticr_jax.agent import builtin
        if settings.reasoner == BUILTIN:
            reasoner = builtin.BuiltinReasoner(
                settings, builtin.load_reader(compute_settings), executor
            )
        else:
            reasoner = LlmReasoner(models["reasoner"], settings)
        if settings.critic_model == BUILTIN:
            critic = builtin.BuiltinCritic(compute_settings, executor)
        elif "critic" in models:
            critic = LlmCritic(models["critic"], settings)
        yield Cast(reasoner, critic, list(models.values()))


@contextlib.asynccontextmanager
async def open_models(
    settings: AgentSettings, *, start_engines: bool
) -> AsyncIterator[Mapping[str, LanguageModel]]:
    models: dict[str, LanguageModel] = {}
    offline = [endpoint for endpoint in settings.endpoints.values() if not endpoint.urls]
    async with contextlib.AsyncExitStack() as stack:
        # Servers first, since their faults show at once and an engine takes minutes to start.
        for role, endpoint in settings.endpoints.items():
            if endpoint.urls:
                models[role] = await stack.enter_async_context(connect(endpoint, settings))
        formats = [_offline_format(endpoint) for endpoint in offline]
        if offline and start_engines:
            owners = offline[: len({endpoint.model for endpoint in offline})]
            # One engine on vLLM's own choice of cards needs no placing, and may span machines.
            placements = place_engines(owners, visible_gpus() if len(owners) > 1 else [])
            engines = {
                owner.model: Engine(stack.enter_context(start_engine(owner, placement)), settings)
                for owner, placement in zip(owners, placements, strict=True)
            }
            for endpoint, format in zip(offline, formats, strict=True):
                engine = engines[endpoint.model]
                models[endpoint.role] = EngineModel(endpoint, engine, format)
        yield models


def _offline_format(endpoint: Endpoint) -> PromptFormat:
    require_vllm(endpoint.model)
    return PromptFormat(endpoint.tokenizer or endpoint.model, endpoint.template_options)
