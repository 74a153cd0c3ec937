"""An LLM as the critic: one call judges the passages, and another rewrites the search."""

import dataclasses
import functools
import re
from collections.abc import Sequence

from criticr_jax.agent import prompts
from criticr_jax.agent.language_model import Call, Completion, Form, LanguageModel, Sampling
from criticr_jax.agent.protocols import SEARCH_R1
from criticr_jax.agent.roles import Episode, Judgement
from criticr_jax.agent.settings import AgentSettings, ModelRoles
from criticr_jax.agent.tags import close_open_tag, disarm, read_field, tag
from criticr_jax.data.retriever import Hit

_RESERVED = re.compile(r"</?(?:satisfactory|reason|instruction|query|think)>|</sat")
# Each leaves the verdict's first letter to a server that drops stop strings. Were nothing left,
# an empty reply would read as a verdict.
_STOPS = {"yes": "es</sat", "no": "o</sat"}
_STOPPED_AT = re.compile(r"<satisfactory>\s*(?:(?P<yes>[yY](?:es</sat)?)|[nN](?:o</sat)?)\Z")
_TEXT = {"type": "string"}
_REWRITE = Form(
    regex=r"<instruction>[^<\n]+</instruction>\n<query>[^<\n]+</query>",
    json_properties={"instruction": _TEXT, "query": _TEXT},
)


def critic_templates(settings: ModelRoles) -> dict[str, str]:
    judge = prompts.read_template(settings.judge_template, prompts.JUDGE, "query", "passages")
    return {
        "judge": judge if "{trace}" in judge else judge + prompts.JUDGE_TRACE,
        "refiner": prompts.read_template(settings.refiner_template, prompts.REFINER, "query"),
    }


class LlmCritic:
    def __init__(self, model: LanguageModel, settings: AgentSettings) -> None:
        self._model, self._settings, self._templates = model, settings, critic_templates(settings)
        self._muses = False
        """It writes something before its verdict, so a stop string could end a mere thought."""
        self._rewriting = self._sampling(_REWRITE)
        self._judging, self._judging_last = (
            self._judge_sampling(("yes", "no") if settings.all_reasons else explained)
            for explained in (("no",), ())
        )

    async def judge(
        self, episode: Episode, query: str, passages: Sequence[Hit], trace: str | None
    ) -> Judgement:
        template = self._templates["judge"]
        # Only the refiner reads a reason, and none follows a yes or the last attempt.
        is_last = len(episode.searches[-1].attempts) > self._settings.refinements
        ask = functools.partial(
            self._ask,
            template.removesuffix(prompts.JUDGE_TRACE) if trace is None else template,
            call=Call(episode, "judge"),
            query=query,
            passages=SEARCH_R1.list_passages(passages),
            trace=trace or "",
        )
        sampling = self._judging_last if is_last else self._judging
        if not self._muses:
            reply = await ask(sampling)
            if _opens_with_verdict(reply.text) or not (
                sampling.stop and _STOPPED_AT.search(reply.text)
            ):
                return parse_judgement(reply)
            self._muses = True
            episode.cost_of("judge").retries += 1
        return parse_judgement(await ask(dataclasses.replace(sampling, stop=())))

    async def refine(
        self, episode: Episode, query: str, instruction: str, reason: str
    ) -> tuple[str, str]:
        slots = {"query": query, "instruction": instruction, "reason": reason}
        call = Call(episode, "refiner")
        reply = await self._ask(self._templates["refiner"], self._rewriting, call, **slots)
        rewrite = functools.partial(read_field, reply.text)
        return rewrite("query") or query, rewrite("instruction") or instruction

    async def _ask(self, template: str, sampling: Sampling, call: Call, **slots: str) -> Completion:
        slots["question"] = call.episode.question
        shown = {name: self._model.disarm(disarm(text, _RESERVED)) for name, text in slots.items()}
        message = {"role": "user", "content": prompts.fill(template, **shown)}
        return await self._model.chat([message], sampling, call)

    def _sampling(self, form: Form) -> Sampling:
        return Sampling(
            max_tokens=self._settings.critic_tokens,
            temperature=self._settings.sampling_temperature,
            form=form if self._settings.structured_outputs else None,
        )

    def _judge_sampling(self, explained: Sequence[str]) -> Sampling:
        reason = r"\n<reason>[^<\n]+</reason>"
        endings = (f"{word}</satisfactory>{reason * (word in explained)}" for word in _STOPS)
        when = f"Leave reason empty, unless satisfactory is {' or '.join(explained)}."
        form = Form(
            regex=f"<satisfactory>({'|'.join(endings)})",
            json_properties={"satisfactory": _TEXT | {"enum": list(_STOPS)}}
            | ({"reason": _TEXT | {"description": when}} if explained else {}),
        )
        stop = tuple(string for word, string in _STOPS.items() if word not in explained)
        return dataclasses.replace(self._sampling(form), stop=stop)


def parse_judgement(reply: Completion) -> Judgement:
    stopped_at = _STOPPED_AT.match(reply.text.lstrip())
    if stopped_at and (reply.stopped or reply.text.endswith("</sat")):
        return Judgement("yes" if stopped_at["yes"] else "no", "")
    verdict = read_field(reply.text, "satisfactory").strip(" .*").lower()
    if verdict not in _STOPS or not (reply.stopped or _opens_with_verdict(reply.text)):
        which = "the reply" if reply.stopped else "the reply, which a token limit cut off"
        return Judgement("error", f"No verdict in {which}: {reply.text}")
    # Half a reason serves the refiner better than none.
    reason = read_field(close_open_tag(reply.text, [tag("reason")]), "reason")
    return Judgement("yes" if verdict == "yes" else "no", reason)


def _opens_with_verdict(reply: str) -> bool:
    return reply.lstrip().startswith("<satisfactory>")
