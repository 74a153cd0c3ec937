"""The loop for one question: speculate, judge, refine and commit, until it ends or is stopped."""

import dataclasses
import math
from collections.abc import Collection
from concurrent.futures import Executor

from criticr_jax.agent.probing import as_prober, take_probe
from criticr_jax.agent.prompts import fill
from criticr_jax.agent.roles import (
    CallFailed,
    ContextLimit,
    Critic,
    Episode,
    Judgement,
    Reasoner,
    Stopper,
    Trace,
)
from criticr_jax.agent.settings import SearchLoopSettings
from criticr_jax.data.batching import Batcher
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.questions import Question
from criticr_jax.data.retriever import Hit, Retriever
from criticr_jax.data.trajectories import (
    Attempt,
    EndReason,
    Role,
    Search,
    Stop,
    Trajectory,
    Transcript,
    Turn,
    Usage,
)

Shown = tuple[str, ...]

_RETRIEVER_TRIES = 3


class SearchLoop:
    def __init__(
        self,
        reasoner: Reasoner,
        critic: Critic | None,
        retriever: Retriever,
        settings: SearchLoopSettings | None = None,
        executor: Executor | None = None,
        *,
        probe: bool = False,
        stopper: Stopper | None = None,
    ) -> None:
        """The retriever is called in the executor, with the searches that arrive together."""
        self._reasoner, self._critic, self._stopper = reasoner, critic, stopper
        self._prober = as_prober(reasoner) if probe or stopper else None
        self._probes_all = probe or bool(stopper and stopper.reads_probes)
        self._settings = settings or SearchLoopSettings()

        def search(requests: list[tuple[str, str, int]]) -> list[list[Hit]]:
            queries, instructions, depths = map(list, zip(*requests, strict=True))
            return retriever.search(queries, max(depths), instructions)

        self._searcher = lambda: Batcher(search, executor)
        self._shared_search = self._searcher()

    def begin(self, question: Question) -> Episode:
        prompt = self._reasoner.prompt(question.question)
        return Episode(question.question, Transcript(prompt=prompt))

    async def run(self, question: Question, episode: Episode | None = None) -> Trajectory:
        """Give the episode from `begin` to see the work in progress."""
        episode, answer = episode or self.begin(question), None
        try:
            end_reason, answer = await self._take_turns(episode)
        except ContextLimit:
            end_reason = "context_limit"
        except CallFailed as error:
            end_reason, episode.error = "error", str(error)
        return self.record(question, episode, end_reason, answer)

    def record(
        self, question: Question, episode: Episode, end_reason: EndReason, answer: str | None = None
    ) -> Trajectory:
        return Trajectory(
            **dataclasses.asdict(question),
            answer=answer,
            end_reason=end_reason,
            error=episode.error,
            protocol=self._reasoner.protocol,
            usage=episode.usage,
            transcript=episode.transcript,
            searches=episode.searches,
            turn_usage=episode.turn_usage,
            probes=episode.probes,
            stop=episode.stop,
        )

    async def _take_turns(self, episode: Episode) -> tuple[EndReason, str | None]:
        head_start = ""
        while True:
            before = episode.usage.get("reasoner", Usage()).model_copy()
            step = await self._reasoner.act(episode, head_start)
            turn = Turn(text=step.text, thought=step.thought)
            episode.transcript.turns.append(turn)
            episode.turn_usage.append(episode.usage.get("reasoner", before).since(before))
            if ending := await self._review(episode, has_answer=step.action == "answer"):
                return ending
            if step.action is None:
                return "no_action", None
            if step.action == "answer":
                return "answer", step.argument
            if len(episode.searches) == self._settings.max_searches:
                return "search_cap", None
            search = Search(query=step.argument, attempts=[])
            episode.searches.append(search)
            head_start = await self._search(episode, search)
            turn.evidence = self._reasoner.evidence(search.committed_passages)

    async def _review(
        self, episode: Episode, *, has_answer: bool
    ) -> tuple[EndReason, str | None] | None:
        """Probes the latest thought and asks the stopper. Gives the ending if that stops."""
        if self._prober is None:
            return None
        iteration = len(episode.searches)
        if self._probes_all:
            await take_probe(self._prober, episode, iteration)
        if self._stopper is None or not iteration:
            return None
        if (chosen := await self._stopper.decide(episode, has_answer=has_answer)) is None:
            return None
        if not 0 <= chosen <= iteration:
            raise CriticrError(f"The stopper gave {chosen!r}. Return 0 to {iteration}, or None.")
        if (probe := await take_probe(self._prober, episode, chosen)).error:
            return None
        episode.stop = Stop(iteration=iteration, answer_from=chosen)
        return "early_stop" if probe.answer else "no_action", probe.answer

    async def _search(self, episode: Episode, search: Search) -> str:
        """Fills in the search, and returns the head start for the next turn."""
        settings, critic = self._settings, self._critic
        request = search.query, settings.instruction
        seen = {hit.name for earlier in episode.searches for hit in earlier.committed_passages}
        traces: dict[Shown, Trace] = {}
        for number in range(settings.refinements + 1):
            before = {role: usage.model_copy() for role, usage in episode.usage.items()}
            query, instruction = request
            sent = fill(settings.query_template, query=query, question=episode.question)
            skipped = seen if settings.skip_rejected else ()
            passages = await self._retrieve(episode, sent, instruction, skipped)
            attempt = Attempt(query=query, instruction=instruction, passages=passages)
            attempt.sent_query = None if sent == query else sent
            search.attempts.append(attempt)
            seen.update(hit.name for hit in passages)
            if critic:
                await self._judge(episode, critic, attempt, traces)
            again = False
            if critic and attempt.verdict == "no" and number < settings.refinements:
                try:
                    previous, request = (
                        request,
                        await critic.refine(episode, *request, attempt.reason or ""),
                    )
                    again = request != previous or bool(settings.skip_rejected)
                except CallFailed as error:
                    episode.error = str(error)
            attempt.usage = _spent_since(before, episode.usage)
            if not again:
                break
        search.committed = _choose_commit(search.attempts)
        return traces.get(_shown(search.committed_passages), Trace("")).head_start

    async def _retrieve(
        self, episode: Episode, query: str, instruction: str, skipped: Collection[str]
    ) -> list[Hit]:
        k, usage = self._settings.k, episode.cost_of("retriever")
        for tries in range(_RETRIEVER_TRIES):
            # The last try goes alone, in case another question's query fails the batch.
            search = self._shared_search if tries < _RETRIEVER_TRIES - 1 else self._searcher()
            usage.calls += 1
            usage.retries += tries > 0
            try:
                hits = await search((query, instruction, k + len(skipped)))
            except CriticrError:
                raise
            except Exception as error:
                failure = f"The retriever failed: {error!r}"
            else:
                return [hit for hit in hits if hit.name not in skipped][:k]
        raise CallFailed(failure)

    async def _judge(
        self, episode: Episode, critic: Critic, attempt: Attempt, traces: dict[Shown, Trace]
    ) -> None:
        """Records the trace and verdict. `traces` keeps those that would be written again alike."""
        try:
            if not attempt.passages:
                judgement = Judgement("no", "The search found no passages.")
            else:
                if self._settings.traces:
                    # A rewritten query often finds the same passages again.
                    trace = traces.get(shown := _shown(attempt.passages))
                    trace = trace or await self._reasoner.speculate(episode, attempt.passages)
                    attempt.trace = trace.thought
                    if trace.head_start:
                        traces[shown] = trace
                judgement = await critic.judge(
                    episode, attempt.query, attempt.passages, attempt.trace
                )
        except CallFailed as error:
            episode.error = str(error)
            judgement = Judgement("error", str(error))
        attempt.verdict, attempt.reason = judgement.verdict, judgement.reason
        attempt.critic_score = judgement.score


def _shown(passages: list[Hit]) -> Shown:
    return tuple(hit.contents for hit in passages)


def _choose_commit(attempts: list[Attempt]) -> int:
    """The last attempt. If every one was rejected, the best that the critic graded."""
    last = len(attempts) - 1
    if attempts[last].verdict != "no":
        return last

    def merit(number: int) -> tuple[bool, float, int]:
        score = attempts[number].critic_score
        return bool(attempts[number].passages), -math.inf if score is None else score, number

    return max(range(len(attempts)), key=merit)


def _spent_since(before: dict[Role, Usage], now: dict[Role, Usage]) -> dict[Role, Usage]:
    spent = {role: usage.since(before.get(role)) for role, usage in now.items()}
    return {role: usage for role, usage in spent.items() if usage != Usage()}
