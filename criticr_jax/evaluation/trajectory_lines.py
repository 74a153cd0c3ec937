"""A trajectory as labelled lines, which the terminal and the report both show."""

import itertools
from collections.abc import Iterator

from criticr_jax.data.trajectories import Attempt, Trajectory

_CHARACTERS_OF_A_PASSAGE = 300
_COLOURS = {"yes": "green", "no": "red", "error": "yellow"}

Line = tuple[int, str, str, str]
"""The indent, the label, the label's style, and the text."""


def lines_of(run: Trajectory) -> Iterator[Line]:
    yield 0, f"Question {full_id(run)}:", "bold", run.question
    probes = {probe.iteration: probe for probe in run.probes}
    steps = itertools.zip_longest(run.transcript.turns, run.searches)
    for iteration, (turn, search) in enumerate(steps):
        yield 0, "", "", ""
        if turn and turn.thought:
            yield 0, "Thought:", "bold", turn.thought
        if probe := probes.get(iteration):
            sureness = "" if probe.confidence is None else f" (confidence {probe.confidence:.2f})"
            yield 0, "Probe:", "bold magenta", (probe.answer or "none") + sureness
        if search:
            yield 0, "Search:", "bold blue", search.query
            for number, attempt in enumerate(search.attempts):
                yield from _attempt_lines(attempt, number, number == search.committed)
    if stop := run.stop:
        where = f"after search {stop.iteration}, with the probe after search {stop.answer_from}"
        yield 0, "Stopped:", "bold magenta", where
    yield 0, "Answer:", "bold", run.answer or f"none ({run.end_reason})"
    if run.golden_answers:
        yield 0, "Gold:", "bold", " | ".join(run.golden_answers)
    if run.error:
        yield 0, "Error:", "bold yellow", run.error
    for role, usage in run.usage.items():
        tokens = f", {usage.prompt_tokens:,} tokens in, {usage.completion_tokens:,} out"
        yield (
            0,
            f"{role}:",
            "dim",
            f"{usage.calls} call{'s' * (usage.calls != 1)}{tokens * bool(usage.prompt_tokens)}",
        )


def _attempt_lines(attempt: Attempt, number: int, is_committed: bool) -> Iterator[Line]:
    label = f"Attempt {number + 1}{' (committed)' * is_committed}:"
    yield 1, label, "bold", f"{attempt.query} [{attempt.instruction}]" if number else ""
    for hit in attempt.passages:
        text = hit.contents.replace("\n", ": ", 1)
        more = "…" * (len(text) > _CHARACTERS_OF_A_PASSAGE)
        yield 2, f"[{hit.id or '-'}]", "dim", text[:_CHARACTERS_OF_A_PASSAGE] + more
    if attempt.trace:
        yield 2, "Trace:", "bold", attempt.trace
    if attempt.verdict:
        yield 2, f"Critic: {attempt.verdict}.", _COLOURS[attempt.verdict], attempt.reason or ""


def full_id(run: Trajectory) -> str:
    return f"{run.dataset}/{run.id}"
