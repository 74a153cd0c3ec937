"""Splits one raw transcript into turns, searches and an answer."""

import re
from collections.abc import Iterator

from criticr_jax.agent.protocols import (
    CRITIC_R,
    PROTOCOLS,
    R1_SEARCHER,
    REACT,
    SEARCH_R1,
    AgentProtocol,
)
from criticr_jax.agent.roles import Step
from criticr_jax.data.trajectories import Attempt, EndReason, Search, Transcript, Turn
from criticr_jax.importing.listings import listing_layout, read_listing
from criticr_jax.importing.results import find_results, first_results
from criticr_jax.importing.runs import Run, Unusable

_REWARD = r"Episode finished, reward = .*"
_LABEL = re.compile(rf"(?m)^(?:Observation[ \d]*:)? *{_REWARD}\n?|{_REWARD}")
_PADDING = re.compile(r"(?:\s|<\|im_end\|>|<\|endoftext\|>|<\|eot_id\|>)*")
_FAMILIES = (SEARCH_R1, R1_SEARCHER, REACT)


def without_label(text: str) -> str:
    """ReAct's environment ends a run by saying whether its answer was right."""
    return _LABEL.sub("", text) if "Episode finished" in text else text


def read_transcript(question: str, prompt: str, text: str, protocol_name: str | None) -> Run:
    prompt, text = without_label(prompt), without_label(text)
    protocol = _choose_protocol(prompt, text, protocol_name)
    turns, searches = [], []
    turn_start = position = 0
    for block in find_results(text, protocol):
        step = _search_before(text[position : block.start], protocol)
        position = block.end
        # The reply to another action stays in the turn, so that turn i still begins search i.
        if step is None:
            continue
        evidence = text[block.start : block.end]
        turns.append(
            Turn(text=text[turn_start : block.start], thought=step.thought, evidence=evidence)
        )
        passages = read_listing(block.listing, protocol)
        attempt = Attempt(query=step.argument, instruction="", passages=passages)
        searches.append(Search(query=step.argument, attempts=[attempt], committed=0))
        turn_start = position
        if not protocol_name and protocol is SEARCH_R1:
            protocol = CRITIC_R if listing_layout(block.listing) is CRITIC_R else protocol
    last = _last_step(text[position:], question, protocol)
    if text[turn_start:]:
        turns.append(Turn(text=text[turn_start:], thought=last.thought))
    endings: dict[str | None, EndReason] = {"answer": "answer", "search": "search_cap"}
    return Run(
        layout="transcript",
        protocol=protocol.name,
        question=question,
        answer=last.argument if last.action == "answer" else None,
        end_reason=endings.get(last.action, "no_action"),
        searches=searches,
        transcript=Transcript(prompt=prompt, turns=turns),
    )


def first_to_show_results(text: str) -> AgentProtocol | None:
    """The first results decide, since their passages may quote any other protocol."""
    found = {at.start(): one for one in _FAMILIES if (at := first_results(text, one))}
    return found[min(found)] if found else None


def _choose_protocol(prompt: str, text: str, name: str | None) -> AgentProtocol:
    shown = first_to_show_results(text)
    if name:
        if shown and not first_results(text, PROTOCOLS[name]):
            raise Unusable("other_protocol", f"this is {shown.name}. Leave out --protocol")
        return PROTOCOLS[name]
    if shown:
        return shown
    if REACT.parse(text, stopped=False).action or re.match(REACT.thought_marks, text.lstrip()):
        return REACT
    # Both other protocols answer alike, but R1-Searcher's prompt opens the thought for it.
    opened_by_prompt = "</think>" in text and "<think>" not in text
    if opened_by_prompt or R1_SEARCHER.actions["search"].opening in prompt + text:
        return R1_SEARCHER
    if re.search(SEARCH_R1.reserved, prompt + text):
        return SEARCH_R1
    raise Unusable("unknown_protocol", "it has no known search or answer. Give --protocol")


def _steps(text: str, protocol: AgentProtocol) -> Iterator[tuple[Step, int]]:
    """Each step, and where it ends."""
    position = 0
    while position < len(text):
        step = protocol.parse(text[position:], stopped=False)
        position += len(step.text)
        yield step, position


def _search_before(text: str, protocol: AgentProtocol) -> Step | None:
    """The search that results answer. The run went on, so earlier tags did not act."""
    if protocol is REACT:
        # Its environments also run an action that lacks the closing bracket.
        steps = _steps(text + "]" * text.count("["), protocol)
        acted = [step for step, _ in steps if step.action]
        return acted[-1] if acted and acted[-1].action == "search" else None
    *_, (step, _) = _steps(text, protocol)
    if step.action == "search":
        return step
    if protocol.actions["search"].opening not in step.text:
        raise Unusable("results_without_search", "results follow a search that was never opened")
    return Step(text=step.text, thought=step.thought, action="search")


def _last_step(text: str, question: str, protocol: AgentProtocol) -> Step:
    last = Step(text=text, thought=protocol.thought_in(text), action=None)
    for step, end in _steps(text, protocol):
        if step.action is None:
            continue
        marks = protocol.actions[step.action]
        action = step.text[step.text.rfind(marks.opening) :]
        is_final = _PADDING.fullmatch(text, end)
        # Search-R1 reminds an agent of the tags after an invalid turn, and agents quote questions.
        is_reminder = step.text.endswith(f"between {marks.opening} and {marks.closing}")
        if is_reminder or (marks.opening in action and action in question and not is_final):
            continue
        if step.action == "search" and last.action == "answer":
            break
        if step.action == "search" and not is_final:
            raise Unusable("search_without_results", "a search is followed by no known results")
        last = step
    return last
