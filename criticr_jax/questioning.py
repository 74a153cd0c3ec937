"""`questions`: synthetic questions and answers, for a corpus that has none."""

import asyncio
import collections
import heapq
import logging
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pydantic_core

from criticr_jax.agent import prompts
from criticr_jax.agent.assembly import check_agent, open_models
from criticr_jax.agent.question_writer import write_question
from criticr_jax.agent.roles import CallFailed, ContextLimit
from criticr_jax.configs import QuestionsConfig
from criticr_jax.data.appending import open_log
from criticr_jax.data.corpus import notes_on_left_out, read_corpus
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.folders import claim_folder, holds_work
from criticr_jax.data.jsonl import read_records
from criticr_jax.data.locations import Location
from criticr_jax.data.passages import Passage
from criticr_jax.data.progress import progress
from criticr_jax.data.questions import SYNTHETIC, Question
from criticr_jax.data.rows import numbered
from criticr_jax.data.storage import remove, sizes_in, write_atomically
from criticr_jax.driving import run_to_completion
from criticr_jax.evaluation import answers

logger = logging.getLogger(__name__)

Replies = dict[int, tuple[str, str]]

_SHOWN_CHARACTERS, _MOST_ANSWER_WORDS = 4000, 12
_POINTS_AT_PASSAGE = re.compile(
    r"\b(the|this) (passage|excerpt)\b|\b(in|to) (the|this) text\b", re.I
)


def make_questions(config: QuestionsConfig) -> dict[str, Any]:
    """Replies wait in a folder beside the file, which is removed once no call is left to make."""
    work = config.out.with_name(f"{config.out.name}.replies")
    if config.out.exists() and not work.exists():
        raise CriticrError(f"{config.out} already exists. Delete it, or choose another --out.")
    run_to_completion(check_agent(config.writer))
    for note in notes_on_left_out(config):
        logger.warning("%s", note)
    chooser = random.Random(config.seed)
    passages = heapq.nsmallest(config.count, read_corpus(config), key=lambda _: chooser.random())
    inputs = {
        "passages": fingerprint_values((passage.id, passage.contents) for passage in passages),
        "prompt": prompts.QUESTION_WRITER,
        "sampling_temperature": config.sampling_temperature,
        "reasoner_options": config.reasoner_options,
        "reasoner": config.reasoner,
    }
    with claim_folder(work, "questions", inputs):
        replies = _earlier_replies(work)
        faults = run_to_completion(_ask(config, passages, replies, work))
        dropped = collections.Counter(faults.values())
        kept = list(_usable(passages, replies, dropped))
        if kept:
            with write_atomically(config.out) as stream:
                stream.writelines(q.to_line(synthetic=True, model=config.reasoner) for q in kept)
    if "failed_call" not in dropped or not holds_work(work):
        remove(work)
    if not kept:
        reasons = ", ".join(f"{n} {why.replace('_', ' ')}" for why, n in dropped.most_common())
        raise CriticrError(
            f"None of {len(passages)} passages gave a usable question ({reasons}). Check the "
            "server's log, or use a stronger instruction-tuned model."
        )
    return {"passages": len(passages), "synthetic_questions": len(kept), "dropped": dict(dropped)}


def _earlier_replies(work: Location) -> Replies:
    logs = (work / name for name in sizes_in(work) if name.endswith(".jsonl"))
    # A kill can tear the last line.
    rows = (
        row for log in logs for _, row in numbered(read_records(log, dict, skip_bad_lines=True))
    )
    return {row["number"]: (row["question"], row["answer"]) for row in rows}


async def _ask(
    config: QuestionsConfig, passages: Sequence[Passage], replies: Replies, work: Location
) -> dict[int, str]:
    """Adds to `replies`, and gives the reason for each that is still missing."""
    writer, faults = config.writer, dict[int, str]()
    waiting = (number for number in range(len(passages)) if number not in replies)

    async def work_through() -> None:
        for number in waiting:
            shown = passages[number].contents[:_SHOWN_CHARACTERS]
            try:
                question, answer = replies[number] = await write_question(model, writer, shown)
                row = {"number": number, "question": question, "answer": answer}
                append(b"\n" + pydantic_core.to_json(row))
            except ContextLimit:
                faults[number] = "context_limit"
            except CallFailed:
                faults[number] = "failed_call"
            advance()

    async with open_models(writer, start_engines=True) as models:
        model = models["reasoner"]
        with (
            open_log(work / "replies.jsonl") as append,
            progress("Writing questions", len(passages), len(replies)) as advance,
        ):
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(min(config.concurrency, len(passages))):
                        workers.create_task(work_through())
            except ExceptionGroup as group:
                raise group.exceptions[0] from None
    return faults


def _usable(
    passages: Sequence[Passage],
    replies: Mapping[int, tuple[str, str]],
    dropped: collections.Counter[str],
) -> Iterator[Question]:
    seen = set()
    for number, (question, answer) in sorted(replies.items()):
        passage, wording = passages[number], answers.normalize(question)
        faults = {
            "malformed_reply": not (wording and answers.normalize(answer)),
            "yes_or_no": not answers.is_findable(answer),
            "answer_not_in_passage": not answers.contains_answer(passage.contents, [answer]),
            "answer_too_long": len(answer.split()) > _MOST_ANSWER_WORDS,
            "answer_in_question": answers.contains_answer(question, [answer]),
            "needs_the_passage": _POINTS_AT_PASSAGE.search(question),
            "repeated": wording in seen,
        }
        if fault := next((name for name, holds in faults.items() if holds), None):
            dropped[fault] += 1
            continue
        seen.add(wording)
        yield Question(
            id=str(number + 1),
            question=question,
            golden_answers=(answer,),
            gold_passage_ids=(passage.id,),
            dataset=SYNTHETIC,
        )
