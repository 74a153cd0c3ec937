"""`Agent`: the search loop for one question at a time, from Python."""

import concurrent.futures
import contextlib
import itertools
import os
from typing import Any, Self

from criticr_jax.agent.assembly import open_agent
from criticr_jax.agent.callables import FunctionCritic, FunctionRetriever, Judge, Search
from criticr_jax.agent.loop import SearchLoop
from criticr_jax.agent.roles import Critic
from criticr_jax.agent.settings import NO_CRITIC
from criticr_jax.collecting import open_agents_retriever
from criticr_jax.configs import AskConfig
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.questions import Question
from criticr_jax.data.retriever import Retriever
from criticr_jax.data.trajectories import Trajectory
from criticr_jax.live_stopping import prepare_stopper
from criticr_jax.retrieval.loop_thread import LoopThread


class Agent:
    """Takes `collect`'s settings as keywords. Threads may share one, and so ask at once.

    `retriever` is an index's folder or URL, a `Retriever`, or a function `(query, k)` that gives
    texts, corpus rows or hits. `critic` is a model's name, a `Critic`, or a function
    `(question, query, passages, trace)` that gives a bool or a `Judgement`.
    """

    def __init__(
        self,
        *,
        retriever: str | os.PathLike[str] | Retriever | Search,
        critic: str | Critic | Judge | None = None,
        **settings: Any,
    ) -> None:
        if isinstance(retriever, str | os.PathLike):
            settings["index"] = retriever
        if not isinstance(critic, str | None) and not hasattr(critic, "judge"):
            # A function writes no rewrites, so the same query moves on to other passages.
            critic, settings = FunctionCritic(critic), {"skip_rejected": True} | settings
        config = AskConfig(
            critic=critic if isinstance(critic, str | None) else NO_CRITIC, **settings
        )
        self._numbers, self._is_closed = itertools.count(1), False
        with contextlib.ExitStack() as stack:
            # Its own thread, since a notebook's already runs an event loop.
            self._events = stack.enter_context(LoopThread())
            searcher: Any = (
                stack.enter_context(open_agents_retriever(config.index, config)) or retriever
            )
            if not hasattr(searcher, "search"):
                searcher = FunctionRetriever(searcher)
            make_stopper = prepare_stopper(config, searcher)
            executor = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
            models = contextlib.AsyncExitStack()
            stack.callback(lambda: self._events.run(models.aclose()))
            opening = open_agent(config, config, executor)
            cast = self._events.run(models.enter_async_context(opening))
            judge: Any = cast.critic if isinstance(critic, str | None) else critic
            self._loop = SearchLoop(
                *(cast.reasoner, judge, searcher, config.loop, executor),
                probe=config.probe,
                stopper=make_stopper(executor),
            )
            self._stack = stack.pop_all()

    def ask(self, question: str) -> Trajectory:
        """A call that fails is recorded in the trajectory's `error`; a dead server raises."""
        if not isinstance(question, str) or not question.strip():
            raise CriticrError("Give ask one question, as a string.")
        if self._is_closed:
            raise CriticrError("This agent is closed. Ask inside its `with` block.")
        asked = Question(id=str(next(self._numbers)), question=question.strip())
        return self._events.run(self._loop.run(asked))

    def close(self) -> None:
        self._is_closed = True
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
