"""vLLM's offline engine as a back end. Requests join the running batch as they come."""

import asyncio
import contextlib
import importlib.util
import math
import os
import sys
import time
import uuid
from collections.abc import Iterator
from typing import Any

from criticr_jax.agent.confidence import Token
from criticr_jax.agent.engine_placement import Placement
from criticr_jax.agent.language_model import Call, Completion, LanguageModel, Sampling
from criticr_jax.agent.prompt_format import PromptFormat
from criticr_jax.agent.roles import CallFailed
from criticr_jax.agent.settings import Connections, Endpoint
from criticr_jax.data.errors import CriticrError

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class Engine:
    """A running engine, which both roles may share."""

    def __init__(self, running: Any, settings: Connections) -> None:
        self._running, self._seconds = running, settings.request_seconds
        self.context_tokens: int = running.model_config.max_model_len
        self._answered_at = -math.inf

    async def generate(self, token_ids: list[int], parameters: Any) -> Any:
        request, began = ({"prompt_token_ids": token_ids}, parameters), time.monotonic()
        try:
            async with asyncio.timeout(self._seconds):
                replies = [r async for r in self._running.generate(*request, uuid.uuid4().hex)]
        except Exception as error:
            is_stalled = isinstance(error, TimeoutError) and self._answered_at < began
            if not (is_stalled or self._running.errored):
                raise CallFailed(f"{error!r} {error.__cause__ or ''}".strip()) from None
            raise CriticrError(
                f"The vLLM engine failed or stalled ({error!r}). Finished questions are saved: "
                "see its log above, then repeat the command."
            ) from error
        self._answered_at = time.monotonic()
        return replies[-1].outputs[0]


class EngineModel(LanguageModel):
    format: PromptFormat

    def __init__(self, endpoint: Endpoint, engine: Engine, format: PromptFormat) -> None:
        super().__init__(endpoint, format, engine.context_tokens)
        self._engine = engine
        self._options = {k: v for k, v in endpoint.options.items() if k != "chat_template_kwargs"}

    async def _complete(self, prompt: str, sampling: Sampling, call: Call) -> Completion:
        token_ids, usage = self.format.token_ids(prompt), call.usage
        usage.calls += 1
        output = await self._engine.generate(token_ids, self._parameters(sampling))
        usage.prompt_tokens += len(token_ids)
        usage.completion_tokens += len(output.token_ids)
        if output.finish_reason in ("abort", "error"):
            raise CallFailed("the engine aborted the request")
        tokens = _chosen_tokens(output) if sampling.log_probabilities else ()
        return Completion(output.text, output.finish_reason == "stop", tokens=tokens)

    def _parameters(self, sampling: Sampling) -> Any:
        import vllm

        kinds = vllm.sampling_params
        fields = sampling.fields() | self._options
        if sampling.log_probabilities:
            fields["logprobs"] = 0
        if sampling.form:
            fields["structured_outputs"] = kinds.StructuredOutputsParams(regex=sampling.form.regex)
        try:
            return vllm.SamplingParams(**fields, output_kind=kinds.RequestOutputKind.FINAL_ONLY)
        except (TypeError, ValueError) as error:
            raise CriticrError(
                f"vLLM refuses the sampling settings ({error}). Check {self.endpoint.role}_options."
            ) from None


def _chosen_tokens(output: Any) -> tuple[Token, ...]:
    steps = zip(output.token_ids, output.logprobs or (), strict=False)
    return tuple(Token(step[id_].decoded_token or "", step[id_].logprob) for id_, step in steps)


def require_vllm(model: str) -> None:
    if importlib.util.find_spec("vllm") is None:
        raise CriticrError(
            f"{model} has no URL, so it needs vLLM, which {sys.executable} lacks. Install the "
            "vllm extra, or run `vllm serve` elsewhere and give --reasoner-url or --critic-url."
        )


def visible_gpus() -> list[str]:
    if _VISIBLE in os.environ:
        return [name for name in os.environ[_VISIBLE].split(",") if name]
    import vllm.platforms

    platform = vllm.platforms.current_platform
    return list(map(str, range(platform.device_count()))) if platform.is_cuda_alike() else []


@contextlib.contextmanager
def start_engine(endpoint: Endpoint, placement: Placement) -> Iterator[Any]:
    # A fork would hang once JAX has started its threads.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    import vllm

    options = {"max_model_len": endpoint.context_tokens, "enable_prefix_caching": True}
    try:
        arguments = vllm.AsyncEngineArgs(model=endpoint.model, **options | placement.options)
        # The engine's own processes, which start here, keep this view of the cards.
        with _seeing(placement.devices):
            engine = vllm.AsyncLLMEngine.from_engine_args(arguments)
    except (TypeError, ValueError, RuntimeError, OSError) as error:
        raise CriticrError(
            f"vLLM could not start {endpoint.model} ({error}). "
            "Check engine_options and context_tokens."
        ) from error
    try:
        yield engine
    finally:
        engine.shutdown()


@contextlib.contextmanager
def _seeing(devices: tuple[str, ...]) -> Iterator[None]:
    before = os.environ.get(_VISIBLE)
    if devices:
        os.environ[_VISIBLE] = ",".join(devices)
    try:
        yield
    finally:
        os.environ.pop(_VISIBLE, None)
        os.environ.update({} if before is None else {_VISIBLE: before})
