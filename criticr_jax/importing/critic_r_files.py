"""The trajectory and training files that the Critic-R authors' scripts write."""

from typing import Annotated, Literal

import pydantic
from pydantic import AliasChoices, Field

from criticr_jax.agent.protocols import CRITIC_R
from criticr_jax.agent.tags import last_between, tag
from criticr_jax.data.fields import Row
from criticr_jax.data.trajectories import Attempt, Search, Transcript, Turn, Verdict
from criticr_jax.importing.listings import read_listing
from criticr_jax.importing.runs import Answers, Filled, Run, Text, Unusable

_CUT = "..."
_BEFORE_PASSAGES = "Retrieved Documents:\n"
_BEFORE_TRACE = "\nCritique of Retrieved Documents:\n"
_BEFORE_FORMAT = "\nOutput Format:\n"


class _Judging(pydantic.BaseModel):
    prompt: str | None = Field(
        default=None, validation_alias=AliasChoices("evaluation_prompt_1", "evaluation_prompt")
    )
    response: str | None = Field(
        default=None, validation_alias=AliasChoices("evaluator_response_1", "evaluator_response")
    )
    extracted_reason: str | None = None


class _Step(pydantic.BaseModel):
    query: Text
    instruction: str = ""
    documents_snippet: str
    is_satisfactory: bool
    updated_feedback: str | None = None
    evaluator_details: _Judging | None = None


class _Generation(pydantic.BaseModel):
    type: Literal["generation"]
    content: str


class _SearchCall(pydantic.BaseModel):
    type: Literal["search_call"]
    initial_query: Text
    refinement_steps: list[_Step] = []
    documents: str = ""


class _TrajectoryLine(pydantic.BaseModel):
    question_idx: int | None = None
    sample_idx: pydantic.NonNegativeInt = 0
    question: Filled
    ground_truths: Answers = []
    execution_trace: list[Annotated[_Generation | _SearchCall, Field(discriminator="type")]]
    final_answer: Text | None = None
    is_correct: bool | None = None


class _Sample(pydantic.BaseModel):
    query: Text = ""
    instruction: str = ""
    documents: str
    reasoning_feedback: str | None = None


class _TrainingLine(pydantic.BaseModel):
    query: Filled
    positive_documents: list[_Sample] | None
    negative_documents: list[_Sample] | None = None
    final_answer: Text
    ground_truths: Answers


def read_trajectory_line(row: Row) -> Run:
    line = _TrajectoryLine.model_validate(row)
    turns: list[Turn] = []
    searches: list[Search] = []
    for event in line.execution_trace:
        if len(turns) == len(searches):
            turns.append(Turn(text=""))
        turn = turns[-1]
        if isinstance(event, _Generation):
            turn.text += event.content
            turn.thought = CRITIC_R.parse(turn.text, stopped=False).thought
            continue
        query, steps = event.initial_query, event.refinement_steps
        listings = [_listing(step) for step in steps] or [event.documents]
        attempts = list(map(_judged_attempt, steps, listings)) or [
            Attempt(query=query, instruction="", passages=read_listing(event.documents, CRITIC_R))
        ]
        # Their reasoner always gets the last attempt, whatever its verdict.
        searches.append(Search(query=query, attempts=attempts, committed=len(attempts) - 1))
        shown = steps[-1].documents_snippet if listings[-1] is None else listings[-1]
        turn.evidence = shown.join(CRITIC_R.evidence)
    return Run(
        layout="critic-r-trajectory",
        protocol=CRITIC_R.name,
        question=line.question,
        golden_answers=line.ground_truths,
        answer=line.final_answer or None,
        end_reason="answer" if line.final_answer else "no_action",
        searches=searches,
        transcript=Transcript(turns=turns),
        position=line.question_idx,
        sample=line.sample_idx,
        correct=line.is_correct,
    )


def read_training_line(row: Row) -> Run:
    """One search of a correct run. The line lacks the question, so its query stands in."""
    line = _TrainingLine.model_validate(row)

    def attempt(sample: _Sample, verdict: Verdict) -> Attempt:
        return Attempt(
            query=sample.query or line.query,
            instruction=sample.instruction,
            passages=read_listing(sample.documents, CRITIC_R),
            trace=sample.reasoning_feedback or None,
            verdict=verdict,
        )

    attempts = [attempt(sample, "no") for sample in line.negative_documents or []]
    if not line.positive_documents:
        raise Unusable("no_positive", "the critic accepted no attempt")
    attempts.append(attempt(line.positive_documents[-1], "yes"))
    if not attempts[-1].passages:
        raise Unusable("no_positive", "the accepted retrieval had failed")
    return Run(
        layout="critic-r-training",
        protocol=CRITIC_R.name,
        question=line.query,
        golden_answers=line.ground_truths,
        answer=line.final_answer,
        end_reason="answer",
        searches=[Search(query=line.query, attempts=attempts, committed=len(attempts) - 1)],
    )


def _judged_attempt(step: _Step, listing: str | None) -> Attempt:
    passages = read_listing(listing or "", CRITIC_R)
    judging = step.evaluator_details or _Judging()
    response = judging.response or ""
    # As in our own loop, a retrieval that found nothing cannot be accepted.
    verdict: Verdict = "yes" if step.is_satisfactory and (passages or listing is None) else "no"
    # Their scripts record a failed call to the judge as an empty reply and a rejection.
    if "response" in judging.model_fields_set and not response.strip():
        verdict = "error"
    return Attempt(
        query=step.query,
        instruction=step.instruction,
        passages=passages,
        passages_cut=listing is None,
        trace=step.updated_feedback or None,
        verdict=verdict,
        reason=judging.extracted_reason or last_between(response, tag("reason")),
    )


def _listing(step: _Step) -> str | None:
    """The whole listing, or None. A step holds its start, and the judge's prompt all of it."""
    # A whole listing ends in a newline, even if its last passage ends in dots.
    if not step.documents_snippet.endswith(_CUT):
        return step.documents_snippet
    start = step.documents_snippet.removesuffix(_CUT)
    prompt = (step.evaluator_details or _Judging()).prompt or ""
    begins = prompt.find(_BEFORE_PASSAGES + start)
    # A passage may hold a heading too, so look for the last, with the trace that follows it.
    trace = step.updated_feedback or ""
    ends = prompt.rfind(_BEFORE_TRACE + trace if _BEFORE_TRACE in prompt else _BEFORE_FORMAT)
    listing = prompt[begins + len(_BEFORE_PASSAGES) : ends]
    if (
        min(begins, ends) < 0
        or listing.strip() == step.documents_snippet
        or len(listing) <= len(start)
    ):
        return None
    return listing.rstrip("\n") + "\n"
