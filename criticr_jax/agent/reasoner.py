"""An LLM as the reasoner, in any protocol."""

import dataclasses
import re
from collections.abc import Sequence

from criticr_jax.agent import prompts
from criticr_jax.agent.confidence import mean_log_probability
from criticr_jax.agent.language_model import Call, Completion, LanguageModel, Sampling
from criticr_jax.agent.protocols import PROTOCOLS
from criticr_jax.agent.roles import Episode, PartialAnswer, Step, Trace
from criticr_jax.agent.settings import ModelRoles
from criticr_jax.agent.tags import THINK, cut_after_first, disarm, split_thinking
from criticr_jax.data.retriever import Hit
from criticr_jax.data.trajectories import Transcript, Turn


def reasoner_template(settings: ModelRoles) -> str:
    protocol = PROTOCOLS[settings.protocol]
    template = prompts.read_template(settings.prompt_template, protocol.template, "question")
    # An editor's final newline would come after the tag that the model goes on from.
    return template.rstrip("\n") if protocol.framing == "plain" else template


class LlmReasoner:
    def __init__(self, model: LanguageModel, settings: ModelRoles) -> None:
        self.protocol: str = settings.protocol
        self._model, self._template = model, reasoner_template(settings)
        self._rules = rules = PROTOCOLS[settings.protocol]
        self._reserved = re.compile(rules.reserved)
        self._turn = Sampling(
            max_tokens=settings.reasoner_tokens,
            temperature=settings.sampling_temperature,
            stop=rules.turn_stops,
        )
        self._trace = dataclasses.replace(
            self._turn,
            max_tokens=settings.trace_tokens,
            stop=(*rules.thought_ends, *rules.turn_stops),
        )
        self._probe = Sampling(
            max_tokens=settings.probe_tokens,
            temperature=0,
            stop=rules.turn_stops,
            log_probabilities=True,
        )

    def prompt(self, question: str) -> str:
        text = prompts.fill(self._template, question=self._as_text(question))
        if self._rules.framing == "chat":
            return text
        assert self._model.format is not None
        if self._rules.framing == "plain":
            return self._model.format.plain(text)
        return self._model.format.render([{"role": "user", "content": text}])

    def evidence(self, passages: Sequence[Hit]) -> str:
        return self._as_text(self._rules.list_passages(passages)).join(self._rules.evidence)

    async def act(self, episode: Episode, head_start: str = "") -> Step:
        if head_start and self._is_whole_turn(head_start):
            return self._rules.parse(head_start, stopped=True)
        sampling = self._turn
        if head_start and self._model.format:
            left = sampling.max_tokens - len(self._model.format.token_ids(head_start))
            sampling = dataclasses.replace(sampling, max_tokens=max(1, left))
        reply = await self._write(head_start, sampling, Call(episode, "reasoner"))
        return self._rules.parse(head_start + reply.text, stopped=reply.stopped)

    async def speculate(self, episode: Episode, passages: Sequence[Hit]) -> Trace:
        reply = await self._write(self.evidence(passages), self._trace, Call(episode, "trace"))
        if self._rules.framing == "chat":
            thought = self._rules.parse(reply.text, stopped=reply.stopped).thought
            head_start = reply.text if reply.stopped else ""
        else:
            assert self._model.format is not None
            text, ending = cut_after_first(reply.text, self._trace.stop)
            thought = self._rules.parse(text, stopped=False).thought
            is_whole = self._is_whole_turn(text)
            head_start = text if is_whole else self._model.format.settled(text, ending)
        return Trace(thought, head_start if self._would_repeat_a_trace else "")

    async def probe(self, episode: Episode, iteration: int) -> PartialAnswer:
        rules, turns = self._rules, episode.transcript.turns
        branch = Transcript(prompt=episode.transcript.prompt, turns=turns[:iteration])
        added = rules.probe_text(turns[iteration].text)
        if rules.framing == "chat":
            # A chat message cannot be continued everywhere, so the answer is asked for.
            branch.turns.append(Turn(text=added or "Thought:"))
            added = prompts.REACT_PROBE
        reply = await self._write(added, self._probe, Call(episode, "probe"), branch)
        answer = reply.text[slice(*rules.locate_probed(reply.text))]
        return PartialAnswer(answer, mean_log_probability(reply.tokens, rules.locate_probed))

    @property
    def _would_repeat_a_trace(self) -> bool:
        is_greedy = self._turn.temperature == 0 and self._model.takes_temperature
        return is_greedy and self._trace.max_tokens <= self._turn.max_tokens

    def _is_whole_turn(self, text: str) -> bool:
        return self._rules.framing == "chat" or text.endswith(self._turn.stop)

    def _as_text(self, foreign: str) -> str:
        return self._model.disarm(disarm(foreign, self._reserved))

    async def _write(
        self, added: str, sampling: Sampling, call: Call, branch: Transcript | None = None
    ) -> Completion:
        """Goes on from the transcript, or a branch of it, and text that is not yet part of it."""
        transcript = branch or call.episode.transcript
        if self._rules.framing != "chat":
            return await self._model.complete(transcript.text + added, sampling, call)
        messages = [{"role": "user", "content": transcript.prompt}]
        for turn in transcript.turns:
            messages += [
                {"role": "assistant", "content": split_thinking(turn.text)[1].strip()},
                {"role": "user", "content": (turn.evidence or added).strip()},
            ]
        reply = await self._model.chat(messages, sampling, call)
        thinking = reply.thinking.join(THINK) if reply.thinking else ""
        return dataclasses.replace(reply, text=thinking + reply.text)
