"""What the two LLM back ends share: the request, the context check, and a model's thinking."""

import abc
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, Literal

from criticr_jax.agent.confidence import Token
from criticr_jax.agent.prompt_format import Messages, PromptFormat
from criticr_jax.agent.roles import ContextLimit, Episode
from criticr_jax.agent.settings import Endpoint
from criticr_jax.agent.tags import THINK, split_thinking
from criticr_jax.data.trajectories import Role, Usage

logger = logging.getLogger(__name__)

# Every field is sent, since vLLM fills unset ones from the model's generation config.
FIXED_SAMPLING = {
    "n": 1,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "include_stop_str_in_output": True,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Form:
    """A reply's shape, as tags for vLLM's structured outputs and as JSON for other servers'."""

    regex: str
    json_properties: Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int
    temperature: float
    stop: tuple[str, ...] = ()
    form: Form | None = None
    log_probabilities: bool = False

    def fields(self) -> dict[str, Any]:
        fields = FIXED_SAMPLING | {"max_tokens": self.max_tokens, "temperature": self.temperature}
        return fields | ({"stop": list(self.stop)} if self.stop else {})


@dataclasses.dataclass(frozen=True)
class Call:
    episode: Episode
    role: Role

    @property
    def usage(self) -> Usage:
        return self.episode.cost_of(self.role)


@dataclasses.dataclass(frozen=True)
class Completion:
    text: str
    stopped: bool
    """By a stop string or the end of the sequence, and not by the token limit."""
    thinking: str | None = None
    """What a chat model thought before its reply; empty if the server hides that."""
    tokens: tuple[Token, ...] = ()
    """All that it wrote, if log-probabilities were asked for and given."""


class LanguageModel(abc.ABC):
    def __init__(self, endpoint: Endpoint, format: PromptFormat | None, limit: int | None) -> None:
        """`limit` is the model's own context. A hosted model may lack both that and a format."""
        self.endpoint, self.format, self._limit = endpoint, format, limit
        self.context_tokens = min(endpoint.context_tokens, limit or endpoint.context_tokens)
        self.adaptations: list[str] = []
        """How requests differ from the settings, because of the model or its server."""
        opening = format.render([{"role": "user", "content": "Hi"}]) if format else ""
        self._starts_in_thought = opening.rstrip().endswith(THINK.opening)
        self._thinks: Literal["inline", "apart"] | None = None

    @property
    def takes_temperature(self) -> bool:
        return True

    async def check(self) -> None:  # noqa: B027
        """Raises whatever only a request can tell, ahead of a long job."""

    def disarm(self, text: str) -> str:
        return self.format.disarm(text) if self.format else text

    async def complete(self, prompt: str, sampling: Sampling, call: Call) -> Completion:
        """Continues raw text, which already holds any special tokens."""
        self._require_room(prompt, sampling)
        return await self._complete(prompt, sampling, call)

    async def chat(self, messages: Messages, sampling: Sampling, call: Call) -> Completion:
        """The reply's text holds none of the model's thinking."""
        prompt = self.format.render(messages) if self.format else ""
        self._require_room(prompt, sampling)
        expects_thought = self._starts_in_thought or self._thinks is not None
        asked = self._leaving_room_to_think(prompt, sampling) if expects_thought else sampling
        reply = self._take_out_thinking(await self._chat(messages, prompt, asked, call))
        if expects_thought and not (reply.stopped or reply.text):
            self._adapt("was cut off while thinking: raise --thinking-tokens, and its context")
        if reply.thinking is None or expects_thought or (reply.stopped and reply.text.strip()):
            return reply
        call.usage.retries += 1
        return await self.chat(messages, sampling, call)

    @abc.abstractmethod
    async def _complete(self, prompt: str, sampling: Sampling, call: Call) -> Completion: ...

    async def _chat(
        self, messages: Messages, prompt: str, sampling: Sampling, call: Call
    ) -> Completion:
        return await self._complete(prompt, sampling, call)

    def _adapt(self, how: str) -> None:
        if (note := f"{self.endpoint.model} {how}.") not in self.adaptations:
            self.adaptations.append(note)
            logger.info("%s", note)

    def _require_room(self, prompt: str, sampling: Sampling) -> None:
        if self.format and not self.format.fits(prompt, self.context_tokens - sampling.max_tokens):
            raise ContextLimit

    def _leaving_room_to_think(self, prompt: str, sampling: Sampling) -> Sampling:
        budget = sampling.max_tokens + self.endpoint.thinking_tokens
        if self.format and self._limit:
            budget = min(budget, self._limit - len(self.format.token_ids(prompt)))
        # A stop string would end the thinking. So would a form, unless the server knows to wait.
        form = sampling.form if self._thinks == "apart" else None
        return dataclasses.replace(sampling, max_tokens=budget, stop=(), form=form)

    def _take_out_thinking(self, reply: Completion) -> Completion:
        if reply.thinking is not None:
            self._thinks = "apart"
        else:
            opened = self._starts_in_thought and self._thinks != "apart"
            thinking, text = split_thinking(THINK.opening * opened + reply.text)
            if thinking is None:
                return reply
            # With no opening tag of its own, it must be in a template that we have not seen.
            self._starts_in_thought |= THINK.opening not in reply.text and self.format is None
            self._thinks = self._thinks or "inline"
            reply = dataclasses.replace(reply, text=text, thinking=thinking)
        self._adapt("thinks, so chat calls get thinking_tokens more tokens and no stop strings")
        return reply
