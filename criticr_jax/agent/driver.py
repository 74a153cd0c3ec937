"""Runs many questions at once, writing each as it finishes, and resumes after a kill."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Protocol

from criticr_jax.agent.roles import Episode
from criticr_jax.agent.tally import Tally
from criticr_jax.data.appending import Append, open_log
from criticr_jax.data.collection import Collection
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.progress import Advance, progress
from criticr_jax.data.question_queue import QuestionQueue
from criticr_jax.data.questions import Question
from criticr_jax.data.trajectories import EndReason, Trajectory
from criticr_jax.data.trajectory_files import to_line

logger = logging.getLogger(__name__)

_FEWEST_TO_GIVE_UP = 8
_SECONDS_BETWEEN_UPDATES = 0.5


class Loop[Given](Protocol):
    """The work on one question."""

    def begin(self, question: Given, /) -> Episode: ...

    async def run(self, question: Given, episode: Episode, /) -> Trajectory: ...

    def record(self, question: Given, episode: Episode, end_reason: EndReason, /) -> Trajectory: ...


class Driver[Work: (Question, Trajectory)]:
    def __init__(
        self,
        questions: QuestionQueue[Work],
        collection: Collection,
        tally: Tally,
        *,
        skip_bad_lines: bool = False,
    ) -> None:
        """Takes in what earlier runs left. Their incomplete questions will run again."""
        self._questions: QuestionQueue[Work] = questions
        self._collection, self._tally = collection, tally
        self._running: dict[tuple[str, str], tuple[Work, Episode]] = {}
        for earlier in collection.resume(tally.is_done, skip_bad_lines=skip_bad_lines):
            if earlier.key in questions:
                questions.strike(earlier.key)
                self._tally.add(earlier)
        for abandoned in collection.abandoned():
            if abandoned.key in questions:
                self._tally.charge(abandoned.usage)

    async def drive(
        self, loop: Loop[Work], concurrency: int, require_folder: Callable[[], None]
    ) -> dict[str, Any]:
        tally, total = self._tally, len(self._questions)
        # Failures finish first, so wait for more than one round of questions before giving up.
        patience = max(_FEWEST_TO_GIVE_UP, min(total, 2 * concurrency))

        async def work(waiting: Iterator[Work], append: Append) -> None:
            for question in waiting:
                episode = loop.begin(question)
                self._running[question.key] = question, episode
                trajectory = await loop.run(question, episode)
                require_folder()
                append(to_line(trajectory))
                del self._running[question.key]
                tally.add(trajectory)
                if tally.incomplete == tally.questions >= patience:
                    raise CriticrError(_explain_failure(trajectory, tally.incomplete))

        try:
            with (
                open_log(self._collection.log) as append,
                progress("Collecting", total, tally.questions) as advance,
            ):
                # Workers share one iterator, so questions advance with no barrier between turns.
                waiting = self._questions.waiting()
                async with self._showing(advance), asyncio.TaskGroup() as workers:
                    for _ in range(min(concurrency, total)):
                        workers.create_task(work(waiting, append))
        except BaseException as error:
            # The disk may be full, and that error is already on its way.
            with contextlib.suppress(OSError, CriticrError):
                require_folder()
                self._keep_accounts(loop)
            cause = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error
            raise cause from cause.__cause__
        for warning in tally.warnings():
            logger.warning("%s", warning)
        return tally.summary()

    def _keep_accounts(self, loop: Loop[Work]) -> None:
        if self._tally.incomplete == self._tally.questions:
            # Nothing but failures would tie the folder to the settings that caused them.
            self._collection.abandon_log()
        for _, episode in self._running.values():
            episode.error = "The run stopped."
        cut_short = (loop.record(*work, "error") for work in self._running.values())
        self._collection.abandon(cut_short, self._collection.log, uuid.uuid4().hex)

    @contextlib.asynccontextmanager
    async def _showing(self, advance: Advance) -> AsyncIterator[None]:
        tally = self._tally
        began, done_before, tokens_before = time.monotonic(), tally.questions, tally.new_tokens
        shown = done_before

        def show() -> None:
            nonlocal shown
            seconds, running = time.monotonic() - began, self._running.values()
            tokens = sum(u.completion_tokens for _, e in running for u in e.usage.values())
            tokens += tally.new_tokens - tokens_before
            parts = [f"{(tally.questions - done_before) / seconds:,.2f} questions/s"]
            parts += [f"{tokens / seconds:,.0f} tokens/s"] * bool(tokens)
            parts += [] if tally.acceptance is None else [f"{tally.acceptance:.0%} accepted"]
            parts += [f"{tally.incomplete:,} failed"] * bool(tally.incomplete)
            advance(tally.questions - shown, ", ".join(parts))
            shown = tally.questions

        async def keep_showing() -> None:
            while True:
                await asyncio.sleep(_SECONDS_BETWEEN_UPDATES)
                show()

        showing = asyncio.create_task(keep_showing())
        try:
            yield
        finally:
            showing.cancel()
        show()


def _explain_failure(last: Trajectory, count: int) -> str:
    if last.error:
        return (
            f"All {count} questions so far failed ({last.error}). Mend that and repeat the command."
        )
    return (
        f"None of {count} questions fits the model's context with its output budget. Lower "
        "--reasoner-tokens or --k, or raise --context-tokens and the server's --max-model-len."
    )
