"""Reads the tags in a model's own new text, and disarms those in anyone else's."""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import NamedTuple


class Marks(NamedTuple):
    opening: str
    closing: str


def tag(name: str) -> Marks:
    return Marks(f"<{name}>", f"</{name}>")


THINK = tag("think")


def last_between(text: str, marks: Marks) -> str | None:
    """The trimmed contents of the last complete occurrence of a tag."""
    before, closed, _ = text.rpartition(marks.closing)
    _, opened, contents = before.rpartition(marks.opening)
    return contents.partition(marks.closing)[0].strip() if closed and opened else None


def read_field(reply: str, name: str) -> str:
    """From a reply in tags or in JSON; empty if it has none."""
    # A server that ignores the schema leaves the model free to write a Markdown block.
    if (bare := reply.strip().strip("`").removeprefix("json").lstrip()).startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(bare).get(name)
            return value.encode().decode().strip() if isinstance(value, str) else ""
    return last_between(reply, tag(name)) or ""


def cut_after_first(text: str, ends: Iterable[str]) -> tuple[str, str | None]:
    """The text through the first of these strings to end, and which one that was."""
    found = {text.find(end) + len(end): end for end in ends if end in text}
    return (text[: min(found)], found[min(found)]) if found else (text, None)


def close_open_tag(text: str, tags: Iterable[Marks]) -> str:
    """Restores the stop string that a server cut off."""
    latest = max(tags, key=lambda marks: text.rfind(marks.opening))
    is_open = text.rfind(latest.opening) > text.rfind(latest.closing)
    return text + latest.closing if is_open else text


def split_thinking(text: str) -> tuple[str | None, str]:
    """What a chat model thought, if anything, and its reply. Cut off in thought, it has none."""
    thinking, closed, reply = text.rpartition(THINK.closing)
    if not closed and not text.lstrip().startswith(THINK.opening):
        return None, text
    thinking, reply = (thinking, reply) if closed else (text, "")
    return thinking.lstrip().removeprefix(THINK.opening), reply


def disarm(text: str, reserved: re.Pattern[str]) -> str:
    r"""Writes <answer> as <answer\>, which does not act even if a model copies it."""
    return reserved.sub(lambda found: f"{found[0][:-1]}\\{found[0][-1]}", text)
