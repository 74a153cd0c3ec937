"""`collect`: joins questions, a retriever and the agent, and hands them to the driver."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

from criticr_jax.agent.assembly import Cast, describe_agent
from criticr_jax.agent.loop import SearchLoop
from criticr_jax.agent.tally import Tally
from criticr_jax.configs import AgentConfig, CollectConfig
from criticr_jax.data.folders import claim_folder
from criticr_jax.data.question_files import stream_questions
from criticr_jax.data.question_queue import QuestionQueue
from criticr_jax.data.questions import Question
from criticr_jax.driving import fill_folder, share_devices
from criticr_jax.live_stopping import describe_stopping, prepare_stopper
from criticr_jax.retrieval.opening import IndexSource, fingerprint_of, open_retriever


def collect_trajectories(config: CollectConfig) -> dict[str, Any]:
    read = stream_questions(config.questions, config)
    with contextlib.ExitStack() as stack:
        questions = stack.enter_context(QuestionQueue(Question, read, *config.share))
        inputs = {
            "questions": questions.fingerprint,
            "index": fingerprint_of(config.index),
            "precision": config.precision,
            **describe_agent(config),
            **describe_stopping(config),
        }
        folder = stack.enter_context(
            claim_folder(config.out, "trajectories", inputs, share=config.share)
        )
        if folder.result and not _could_improve(folder.result, config):
            return folder.result
        retriever = stack.enter_context(open_agents_retriever(config.index, config))
        make_stopper = prepare_stopper(config, retriever)

        def make_loop(cast: Cast, executor: Executor) -> SearchLoop:
            roles = cast.reasoner, cast.critic, retriever
            stopper = make_stopper(executor)
            return SearchLoop(*roles, config.loop, executor, probe=config.probe, stopper=stopper)

        return fill_folder(config, folder, questions, make_loop, Tally())


@contextlib.contextmanager
def open_agents_retriever(source: IndexSource | None, config: AgentConfig) -> Iterator[Any]:
    """Also readies JAX, if the retriever, the built-in agent or a stopper will start it."""
    if config.uses_builtin or config.stopper or not isinstance(source, str | None):
        share_devices(config)
    if source is None:
        yield None
        return
    seconds, retries = config.request_seconds, config.retries
    with open_retriever(source, config, seconds=seconds, retries=retries) as retriever:
        yield retriever


def _could_improve(result: dict[str, Any], config: CollectConfig) -> bool:
    """An offline engine takes minutes to start, and its context is what it was."""
    is_served = any(endpoint.urls for endpoint in config.endpoints.values())
    hopeless = 0 if is_served else result["end_reasons"].get("context_limit", 0)
    return config.retry_failed and result["incomplete_questions"] > hopeless
