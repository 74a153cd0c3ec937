"""Settings of the search loop and of the models that it calls."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, PositiveInt

from criticr_jax.data.retriever import DEFAULT_INSTRUCTION
from criticr_jax.data.settings import OneOrMore, Settings
from criticr_jax.data.urls import plain_url

BUILTIN = "builtin"
NO_CRITIC = "none"
MOST_PASSAGES = 100

# So that a recipe cannot send just any secret to its servers.
KeyVariable = Annotated[str, Field(pattern=r"^CRITICR_\w+$")]

_LOOPS_FIELDS = {"model", "prompt", "messages", "max_tokens", "temperature", "stop", "stream", "n"}


class SearchLoopSettings(Settings):
    k: int = Field(default=1, ge=1, le=MOST_PASSAGES)
    """Passages in each retrieval."""
    refinements: int = Field(default=2, ge=0, le=50)
    """Rewrites that the critic may make in one search. With 0 it still judges."""
    max_searches: int = Field(default=10, ge=1, le=50)
    """Searches that one question may make."""
    instruction: str = DEFAULT_INSTRUCTION
    """The retrieval instruction of each first attempt."""
    query_template: str = Field(default="{query}", pattern=r"\{query\}")
    """What the retriever is sent, from {query} and {question}, for one that was trained on both."""
    traces: bool = True
    """Show the judge the reasoner's speculative thought on the passages."""
    skip_rejected: bool | None = None
    """Never retrieve a rejected or committed passage again. Unset: on for the built-in agent."""


class LlmSettings(Settings):
    structured_outputs: bool = True
    """Hold the critic's replies and written questions to their form, where the server can."""
    reasoner_tokenizer: str | None = None
    """The name or folder with the reasoner's chat template, if a server renames the model."""
    sampling_temperature: float = Field(default=0.0, ge=0)
    """For every LLM call. 0 is greedy."""
    context_tokens: PositiveInt = 8192
    """The longest prompt plus output. A server's own limit applies if it is lower."""
    thinking_tokens: PositiveInt = 4096
    """Further new tokens in each chat call, for a model that turns out to think first."""
    reasoner_options: dict[str, Any] = {}
    """Further fields of the reasoner's requests, such as {reasoning_effort: low}."""

    @pydantic.field_validator("reasoner_options", "critic_options", check_fields=False)
    @classmethod
    def _leaves_the_loop_its_fields(cls, options: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(options.keys() & _LOOPS_FIELDS):
            raise ValueError(f"{', '.join(taken)} cannot be set here, as other settings decide it")
        return options


class ModelRoles(LlmSettings):
    reasoner: str
    """The agent's model, or builtin. Without a URL it is loaded into an offline vLLM engine."""
    critic: str | None = None
    """The critic's model, builtin, or none. Unset, it is the reasoner's model."""
    protocol: Literal["search-r1", "critic-r", "r1-searcher", "react"] = "search-r1"
    """How the reasoner searches and answers. react suits any chat model, hosted ones too."""
    builtin_searches: Literal["until-confident", "two"] = "until-confident"
    """When the built-in agent answers: once it is sure, within five searches, or after two."""
    prompt_template: Path | None = None
    """A text file with {question} in it, to replace the reasoner's instructions."""
    judge_template: Path | None = None
    """A text file with {query} and {passages}, and perhaps {question} and {trace}."""
    refiner_template: Path | None = None
    """A text file with {query}, and perhaps {question}, {instruction} and {reason}."""
    all_reasons: bool = False
    """Have the judge explain every verdict, and not only those that the refiner reads."""
    reasoner_tokens: PositiveInt = 2048
    """New tokens in a reasoner turn."""
    trace_tokens: PositiveInt = 1024
    """New tokens in a speculative trace."""
    probe_tokens: PositiveInt = 64
    """New tokens in a probe's answer."""
    critic_tokens: PositiveInt = 512
    """New tokens in a judge or refiner reply."""
    critic_options: dict[str, Any] = {}
    """The same for the critic, such as {chat_template_kwargs: {enable_thinking: false}}."""

    @property
    def critic_model(self) -> str:
        return self.critic or self.reasoner


class Connections(Settings):
    """Where the models run. None of this changes a trajectory, so a resumed run may differ."""

    reasoner_url: OneOrMore[str] | None = None
    """The /v1 base of one or more OpenAI-compatible servers."""
    critic_url: OneOrMore[str] | None = None
    """The critic's servers, if not the reasoner's."""
    reasoner_key_variable: KeyVariable | None = "CRITICR_API_KEY"
    """The environment variable with the key for reasoner_url. Its name starts with CRITICR_."""
    critic_key_variable: KeyVariable | None = "CRITICR_CRITIC_API_KEY"
    """The same for a critic on other servers."""
    concurrency: int = Field(default=256, ge=1, le=10_000)
    """Questions in progress at once."""
    request_seconds: float = Field(default=600, gt=0)
    """Time allowed for one request."""
    patience_seconds: float = Field(default=180, gt=0)
    """A server that finishes no request for this long is dead."""
    retries: int = Field(default=3, ge=0, le=20)
    """Further tries after a request times out or a server fails."""
    engine_options: dict[str, Any] = {}
    """Arguments for the offline vLLM engine, such as {tensor_parallel_size: 2}."""
    critic_engine_options: dict[str, Any] = {}
    """Those that differ for the critic's engine, if the critic is another model."""
    reasoner_devices: str | None = Field(default=None, coerce_numbers_to_str=True)
    """CUDA_VISIBLE_DEVICES for the reasoner's engine, such as 0,1. The model is split over them."""
    critic_devices: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The same for the critic's engine. Unset, two engines take separate cards if there are any."""
    retriever_device: Literal["auto", "cpu", "accelerator"] = "auto"
    """Where JAX encodes and searches. auto is the CPU beside an offline engine or on a TPU pod."""
    retriever_memory_fraction: float | None = Field(default=None, gt=0, le=1)
    """The share of a GPU that JAX may take. Unset, it takes only what it uses."""

    def key_variable(self, url: str) -> str | None:
        """Each key goes to its own servers alone."""
        is_reasoners = url in (self.reasoner_url or ())
        return self.reasoner_key_variable if is_reasoners else self.critic_key_variable

    @pydantic.field_validator("reasoner_url", "critic_url")
    @classmethod
    def _are_plain_urls(cls, urls: list[str] | None) -> list[str] | None:
        hints = {"example": "http://localhost:8000/v1", "key_variable": "CRITICR_API_KEY"}
        return urls and list(dict.fromkeys(plain_url(url, **hints) for url in urls))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Endpoint:
    """The LLM that plays one role."""

    role: str
    model: str
    urls: tuple[str, ...]
    """Empty for an offline engine."""
    chats: bool
    tokenizer: str | None
    options: Mapping[str, Any]
    context_tokens: int
    output_tokens: int
    thinking_tokens: int
    devices: tuple[str, ...]
    engine_options: Mapping[str, Any]

    @property
    def template_options(self) -> Mapping[str, Any]:
        return self.options.get("chat_template_kwargs") or {}


class AgentSettings(Connections, SearchLoopSettings, ModelRoles):
    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.reasoner == NO_CRITIC:
            raise ValueError("Only the critic can be none. Give --reasoner a model, or builtin.")
        for role, model, url in (
            ("reasoner", self.reasoner, self.reasoner_url),
            ("critic", self.critic_model, self.critic_url),
        ):
            if url and model == BUILTIN:
                raise ValueError(f"{role}_url needs a model: name it with --{role}.")
        if max(self.reasoner_tokens, self.trace_tokens, self.critic_tokens) >= self.context_tokens:
            raise ValueError(
                f"context_tokens={self.context_tokens} leaves no room for a prompt. "
                "Raise it, or lower reasoner_tokens, trace_tokens and critic_tokens."
            )
        return self

    @property
    def endpoints(self) -> dict[str, Endpoint]:
        """For each role that an LLM plays."""
        reasoner = Endpoint(
            role="reasoner",
            model=self.reasoner,
            urls=tuple(self.reasoner_url or ()),
            chats=self.protocol == "react",
            tokenizer=self.reasoner_tokenizer,
            options=self.reasoner_options,
            context_tokens=self.context_tokens,
            output_tokens=self.reasoner_tokens,
            thinking_tokens=self.thinking_tokens,
            devices=_listed(self.reasoner_devices),
            engine_options=self.engine_options,
        )
        is_same = self.critic_model == self.reasoner
        critic = dataclasses.replace(
            reasoner,
            role="critic",
            model=self.critic_model,
            urls=tuple(self.critic_url or (reasoner.urls if is_same else ())),
            chats=True,
            tokenizer=self.reasoner_tokenizer if is_same else None,
            options=self.critic_options,
            output_tokens=self.critic_tokens,
            devices=_listed(self.critic_devices),
            engine_options=self.engine_options | self.critic_engine_options,
        )
        return {at.role: at for at in (reasoner, critic) if at.model not in (BUILTIN, NO_CRITIC)}

    @property
    def uses_builtin(self) -> bool:
        return BUILTIN in (self.reasoner, self.critic_model)

    @property
    def loop(self) -> SearchLoopSettings:
        skip = self.uses_builtin if self.skip_rejected is None else self.skip_rejected
        return SearchLoopSettings.taken_from(self, skip_rejected=skip)

    @property
    def retrieves_on_cpu(self) -> bool:
        uses_engine = any(not endpoint.urls for endpoint in self.endpoints.values())
        return self.retriever_device == "cpu" or (self.retriever_device == "auto" and uses_engine)


def _listed(devices: str | None) -> tuple[str, ...]:
    return tuple((devices or "").replace(",", " ").split())
