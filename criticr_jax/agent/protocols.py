"""How each kind of agent writes a search or an answer, and how it is shown passages."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from criticr_jax.agent import prompts
from criticr_jax.agent.roles import Action, Step
from criticr_jax.agent.tags import (
    THINK,
    Marks,
    close_open_tag,
    cut_after_first,
    last_between,
    split_thinking,
    tag,
)
from criticr_jax.data.retriever import Hit


@dataclasses.dataclass(frozen=True, kw_only=True)
class AgentProtocol:
    name: str
    template: str
    """The instructions, with {question} in them."""
    framing: Literal["templated", "plain", "chat"]
    """One growing text, after a chat template or as it is; or a chat message for each turn."""
    parser: Callable[["AgentProtocol", str, bool], Step]
    actions: Mapping[Action, Marks]
    turn_stops: tuple[str, ...]
    thought_ends: tuple[str, ...]
    """Where a trace may stop short of its action."""
    probe_opening: str = ""
    """What a probe writes after the thought, to force an answer."""
    thought_marks: str
    """A pattern for what is removed from a recorded thought."""
    reserved: str
    """A pattern for what would act if the reasoner copied it from a passage or a question."""
    evidence: Marks
    passage: str
    """One passage's line, from n, title and text."""
    trims_passages: bool = True
    no_passages: str = ""
    query_edits: tuple[tuple[str, str], ...] = ()

    def parse(self, text: str, *, stopped: bool) -> Step:
        """Reads one turn of the reasoner's own text. `stopped` is false at a token limit."""
        step = self.parser(self, text, stopped)
        argument = step.argument
        for old, new in self.query_edits if step.action == "search" else ():
            argument = argument.replace(old, new)
        argument = argument.strip()
        action = step.action if argument else None
        return Step(
            text=step.text, thought=self.thought_in(step.thought), action=action, argument=argument
        )

    def probe_text(self, turn: str) -> str:
        """The turn as a probe shows it: cut after its thought, with the answer begun."""
        if self.framing == "chat":
            reply = split_thinking(turn)[1]
            return re.split(_ACTION_LABEL, reply)[0].rstrip("*_# \n").strip()
        before, begun, _ = turn.partition(self.actions["answer"].opening)
        if begun:
            return before + begun
        thought, ending = cut_after_first(turn, self.thought_ends)
        if self.probe_opening.startswith(THINK.closing):
            thought = thought.removesuffix(ending or "").rstrip()
        elif ending is None:
            thought = ""
        return thought + self.probe_opening

    def locate_probed(self, reply: str) -> tuple[int, int]:
        """Where the answer starts and ends in a probe's reply."""
        if self.framing != "chat":
            return 0, len(reply.partition(self.actions["answer"].closing)[0])
        step = self.parser(self, reply, True)
        if step.action != "answer":
            return 0, 0
        end = len(step.text) - len(self.actions["answer"].closing)
        return end - len(step.argument), end

    def thought_in(self, text: str) -> str:
        return re.sub(self.thought_marks, "", text).strip()

    def list_passages(self, passages: Sequence[Hit]) -> str:
        lines = []
        for number, passage in enumerate(passages, start=1):
            title, _, text = passage.contents.partition("\n")
            lines.append(self.passage.format(n=number, title=title, text=text))
        listed = "".join(lines)
        return (listed.strip() if self.trims_passages else listed) or self.no_passages


def _parse_tags(protocol: AgentProtocol, text: str, stopped: bool) -> Step:
    actions = protocol.actions
    if stopped:
        text = close_open_tag(text, actions.values())
    text, closing = cut_after_first(text, [marks.closing for marks in actions.values()])
    for action, marks in actions.items():
        if marks.closing == closing and (argument := last_between(text, marks)):
            thought = text.rpartition(marks.opening)[0]
            return Step(text=text, thought=thought, action=action, argument=argument)
    return Step(text=text, thought=text, action=None)


# Chat models number the label, and dress it in Markdown.
_ACTION_LABEL = r"(?i:\baction[ \d*_]{0,8}:[\s*_`]{0,8}(search|finish) ?\[)"
_CHARACTERS_OF_THINKING = 2000


def _parse_react(protocol: AgentProtocol, text: str, stopped: bool) -> Step:
    thinking, reply = split_thinking(text)
    label, depth = re.search(_ACTION_LABEL, reply), 1
    thought = reply[: label.start()].rstrip("*_# ") if label else reply
    # The thinking can run to pages, so it counts only where the reply has no thought.
    thought = protocol.thought_in(thought) or (thinking or "")[-_CHARACTERS_OF_THINKING:]
    for bracket in re.finditer(r"[\[\]]", reply[label.end() :] if label else ""):
        depth += 1 if bracket[0] == "[" else -1
        if label and not depth:
            end = label.end() + bracket.start()
            return Step(
                text=text.removesuffix(reply) + reply[: end + 1],
                thought=thought,
                action="search" if label[1].lower() == "search" else "answer",
                argument=reply[label.end() : end],
            )
    return Step(text=text, thought=thought, action=None)


SEARCH_R1 = AgentProtocol(
    name="search-r1",
    template=prompts.SEARCH_R1,
    framing="templated",
    parser=_parse_tags,
    actions={"search": tag("search"), "answer": tag("answer")},
    turn_stops=("</search>", "</answer>"),
    thought_ends=("</think>",),
    probe_opening="\n\n<answer>",
    thought_marks=r"</?think>",
    reserved=r"</?(?:think|search|answer|information)>",
    evidence=Marks("\n\n<information>", "</information>\n\n"),
    passage="Doc {n}(Title: {title}) {text}\n",
)
CRITIC_R = dataclasses.replace(
    SEARCH_R1,
    name="critic-r",
    evidence=Marks("\n<information>", "</information>\n"),
    passage="Doc {n} (Title: {title}): {text}\n",
    trims_passages=False,
)
R1_SEARCHER = AgentProtocol(
    name="r1-searcher",
    template=prompts.R1_SEARCHER,
    framing="plain",
    parser=_parse_tags,
    actions={"search": Marks("<|begin_of_query|>", "<|end_of_query|>"), "answer": tag("answer")},
    turn_stops=("<|end_of_query|>", "</answer>"),
    thought_ends=("</think>", "<|begin_of_query|>"),
    probe_opening="</think>\n\n<answer>",
    thought_marks=r"</?think>|<\|begin_of_query\|>",
    reserved=r"</?(?:think|answer)>|<\|(?:begin|end)_of_(?:query|documents)\|>",
    evidence=Marks("\n\n<|begin_of_documents|>\n", "<|end_of_documents|>\n\n"),
    # Its corpus has three spaces after each title.
    passage="({n}){title}   {text}\n",
    trims_passages=False,
    no_passages="None",
    query_edits=(('"', ""), ("'", ""), ("...", ""), ("\t", " ")),
)
REACT = AgentProtocol(
    name="react",
    template=prompts.REACT,
    framing="chat",
    parser=_parse_react,
    actions={"search": Marks("Action: search[", "]"), "answer": Marks("Action: finish[", "]")},
    turn_stops=("\nObservation:",),
    # A chat message cannot be continued everywhere, so a trace is a whole turn.
    thought_ends=(),
    thought_marks=r"(?im)^[ *_#]{0,8}thought[ \d*_]{0,8}:[*_]{0,4}",
    reserved=rf"{_ACTION_LABEL}|\nObservation:|</?think>",
    evidence=Marks("\nObservation: ", "\n"),
    passage="Doc {n}(Title: {title}) {text}\n",
    no_passages="Nothing was found.",
)
PROTOCOLS = {protocol.name: protocol for protocol in (SEARCH_R1, CRITIC_R, R1_SEARCHER, REACT)}
