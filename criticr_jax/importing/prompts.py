"""Separates a recorded prompt from what the agent wrote, so that its examples never act."""

import re

from criticr_jax.importing.runs import Unusable
from criticr_jax.importing.transcripts import first_to_show_results

CHAT_MARK = "<|im_start|>"
_CHAT_REPLY = re.compile(r"<\|im_start\|>assistant\r?\n?")
_PLAIN_REPLY = r"\r?\nAssistant:(?: ?<think>)?"
_PLAIN_PROMPTS = (
    re.compile(rf"(?ms)^User:(.*?){_PLAIN_REPLY}"),
    re.compile(r"\bQuestion:(.*)\n?"),
)


def split_prompt(text: str) -> tuple[str, str, str]:
    """The question, the prompt and the rest, from a text that begins with its prompt."""
    if CHAT_MARK in text and (reply := _CHAT_REPLY.search(text)):
        message = text[: reply.start()].rpartition(f"{CHAT_MARK}user")[2]
        message = message.partition("<|im_end|>")[0]
        # Examples come before the question, each on lines of its own.
        asked = re.findall(r"\bQuestion:(.*?)(?=\nQuestion:|\Z)", message, re.DOTALL)
        question, end, again = asked[-1] if asked else message, reply.end(), f"\n{CHAT_MARK}system"
    elif found := [at for pattern in _PLAIN_PROMPTS if (at := pattern.search(text))]:
        first = min(found, key=lambda at: at.start())
        question, end = first[1], first.end()
        again = "\nUser:" if first.re is _PLAIN_PROMPTS[0] else "\nQuestion:"
    else:
        question, end, again = "", 0, ""
    if not question.strip():
        raise Unusable("no_question", "no prompt with `Question:`, `User:` or a chat turn opens it")
    if again in text[end:]:
        raise Unusable(
            "several_runs",
            "examples cannot be told from runs. Write JSON Lines of question and output",
        )
    return question.strip(), text[:end], text[end:]


def prompt_length(text: str, question: str) -> int:
    """How much of the text is a prompt for this known question; usually none."""
    if text.lstrip().startswith(CHAT_MARK) and (reply := _CHAT_REPLY.search(text)):
        return reply.end()
    for label in re.finditer(r"(?:Question|User): *", text):
        if not text.startswith(question, label.end()):
            continue
        tail = re.compile(rf"\??(?:{_PLAIN_REPLY}|\r?\n)").match(text, label.end() + len(question))
        before = text[: label.start()]
        # Results before the question belong to an example, unless the agent is only repeating it.
        if tail and text[tail.end() :].strip():
            return tail.end() if "Question:" in before or not first_to_show_results(before) else 0
    return 0
