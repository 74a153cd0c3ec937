"""Turns the searches of trajectories into training pairs."""

import collections
import functools
import logging
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.folders import claim_folder
from criticr_jax.data.locations import Location
from criticr_jax.data.passages import Passage
from criticr_jax.data.question_files import stream_questions
from criticr_jax.data.retriever import Hit
from criticr_jax.data.trajectories import Attempt, Search, Trajectory
from criticr_jax.data.trajectory_files import read_trajectories
from criticr_jax.evaluation import answers
from criticr_jax.evaluation.retrievers import can_score, findable_answers
from criticr_jax.training.index_mining import Completed, Draft, checksum
from criticr_jax.training.serialization import (
    serialize_draft,
    serialize_index_mining_settings,
    serialize_mining_settings,
    serialize_pair,
)
from criticr_jax.training.settings import (
    AnswerTest,
    MineSettings,
    MiningSettings,
)

logger = logging.getLogger(__name__)

_COUNTS = (
    "trajectories",
    "correct_trajectories",
    "searches",
    "searches_unjudged",
    "searches_with_critic_error",
    "searches_never_accepted",
    "pairs",
    "pairs_with_negatives",
)


class IndexAccess(NamedTuple):
    fingerprint: dict[str, Any]
    complete: Callable[[Sequence[Draft]], Completed]
    """Opens the index, which a finished folder does not need."""


def mine_trajectories(config: MineSettings, index: IndexAccess | None = None) -> dict[str, Any]:
    if index is None and config.uses_index:
        logger.info("With --index, mine also finds hard negatives, which train a better model.")
        config = config.model_copy(update={"index_negatives": 0, "answer_depth": 0})
    counts = collections.Counter(dict.fromkeys(_COUNTS, 0))
    trajectories = read_trajectories(config.trajectories, skip_bad_lines=config.skip_bad_lines)
    if config.eval_questions:
        trajectories = _without(config.eval_questions, trajectories, config, counts)
    drafts = list(draft_pairs(trajectories, config, counts))
    pairs = [] if index else [d.pair(d.positive, d.negatives) for d in drafts if d.positive]
    # Questions finish in any order; sorting makes the dataset depend on their contents alone.
    if index:
        drafts.sort(key=serialize_draft)
    pairs.sort(key=serialize_pair)
    if not (drafts if index else pairs):
        raise CriticrError(_explain_no_pairs(counts))
    test = _test_of(config)
    texts = map(serialize_draft, drafts) if index else map(serialize_pair, pairs)
    inputs = serialize_mining_settings(config) | {
        "correct": test
        if isinstance(test, str)
        else getattr(test, "__name__", type(test).__name__),
        "pairs": fingerprint_values(texts),
    }
    if index:
        inputs |= serialize_index_mining_settings(config) | {"index": index.fingerprint}
    with claim_folder(config.out, "pairs", inputs) as folder:
        if folder.result is not None:
            return folder.result
        if index:
            pairs, found = index.complete(drafts)
            counts.update(found)
        if not pairs:
            raise CriticrError(_explain_no_pairs(counts))
        from criticr_jax.data.pair_dataset import write_pair_dataset

        write_pair_dataset(pairs, config.out)
        counts.update(pairs=len(pairs), pairs_with_negatives=sum(bool(p.negatives) for p in pairs))
        return folder.finish({"correct": inputs["correct"], **counts})


def _without(
    files: list[Location],
    trajectories: Iterable[Trajectory],
    config: MineSettings,
    counts: collections.Counter[str],
) -> Iterator[Trajectory]:
    held_out = stream_questions(files, config, need_answers=False)
    wordings = {answers.normalize(question.question) for question in held_out}
    for trajectory in trajectories:
        if answers.normalize(trajectory.question) in wordings:
            counts["held_out_trajectories"] += 1
        else:
            yield trajectory


def draft_pairs(
    trajectories: Iterable[Trajectory], settings: MiningSettings, counts: collections.Counter[str]
) -> Iterator[Draft]:
    """Adds what it kept and dropped to `counts`."""
    is_correct, takes_any = choose_answer_test(settings), _test_of(settings) == "any"
    for run in trajectories:
        answer, golds = run.answer, run.golden_answers
        is_kept = takes_any or (answer is not None and is_correct(answer, golds, run.question))
        counts.update(trajectories=1, correct_trajectories=int(is_kept))
        if not (is_kept or golds):
            counts["trajectories_without_gold_answers"] += 1
        chosen: list[tuple[Search, Attempt | None]] = []
        for search in run.searches if is_kept else ():
            counts["searches"] += 1
            if cut := sum(attempt.passages_cut for attempt in search.attempts):
                counts["attempts_with_cut_passages"] += cut
            if reason := _reason_to_drop(search):
                counts[reason] += 1
            else:
                accepted = next(attempt for attempt in search.attempts if attempt.verdict == "yes")
                chosen.append((search, accepted))
        if settings.answer_depth and _ends_without_answer(run):
            chosen.append((run.searches[-1], None))
        if chosen:
            draft = _drafting(run)
            for each in chosen:
                yield from _drafts(draft, *each, settings)


def _test_of(settings: MiningSettings) -> str | AnswerTest:
    """Without hard negatives, more pairs would only do more harm."""
    return settings.correct or ("any" if settings.index_negatives else "em")


def choose_answer_test(settings: MiningSettings) -> AnswerTest:
    if not isinstance(name := _test_of(settings), str):
        return name
    named: dict[str, AnswerTest] = {
        "any": lambda *_: True,
        "em": lambda answer, golds, _: answers.exact_match(answer, golds),
        "f1": lambda answer, golds, _: answers.f1(answer, golds) >= settings.f1_threshold,
        "contains": lambda answer, golds, _: answers.contains_answer(answer, golds),
    }
    try:
        test = named.get(name) or pkgutil.resolve_name(name)
        if not callable(test):
            raise ValueError("it is not a function")
        return test
    except (ImportError, AttributeError, ValueError) as error:
        raise CriticrError(
            f"The answer test {name} cannot be imported ({error}). "
            "Name it as module:function, with the module on PYTHONPATH."
        ) from None


def _reason_to_drop(search: Search) -> str | None:
    verdicts = [attempt.verdict for attempt in search.attempts]
    if "error" in verdicts:
        return "searches_with_critic_error"
    if "yes" not in verdicts:
        return "searches_never_accepted" if any(verdicts) else "searches_unjudged"
    # Such an attempt holds no passages, so it gives neither a positive nor a negative.
    if any(attempt.passages_cut and attempt.verdict == "yes" for attempt in search.attempts):
        return "searches_with_cut_positive"
    return None


def _ends_without_answer(run: Trajectory) -> bool:
    """Whether the last search had still to bring the answer, and was given nothing accepted."""
    if not can_score(run) or run.end_reason in ("error", "context_limit"):
        return False
    *earlier, last = run.searches
    if any(attempt.verdict in ("yes", "error") for attempt in last.attempts):
        return False
    golds, given = findable_answers(run), (h for s in earlier for h in s.committed_passages)
    return not any(answers.contains_answer(hit.contents, golds) for hit in given)


def _drafting(run: Trajectory) -> Callable[..., Draft]:
    """Fills in what all of a run's drafts share."""
    useful = {
        checksum(hit.contents)
        for search in run.searches
        for number, attempt in enumerate(search.attempts)
        if attempt.verdict == "yes" or number == search.committed
        for hit in attempt.passages
    }
    return functools.partial(
        Draft,
        question=answers.normalize(run.question),
        answers=tuple(findable_answers(run)),
        useful=tuple(sorted(useful)),
    )


def _drafts(
    draft: Callable[..., Draft], search: Search, accepted: Attempt | None, settings: MiningSettings
) -> Iterator[Draft]:
    positives = _by_identity(accepted.passages if accepted else ())
    rejected = _by_identity(
        hit for attempt in search.attempts if attempt.verdict == "no" for hit in attempt.passages
    )
    negatives = [passage for key, passage in rejected.items() if key not in positives]
    requests = {search.query: search.first_instruction}
    if accepted and not settings.default_instruction:
        requests[search.query] = accepted.instruction
    if accepted and settings.rewritten_queries:
        requests.setdefault(accepted.query, accepted.instruction)
    for query, instruction in requests.items():
        for positive in positives.values() if accepted else [None]:
            yield draft(
                query=query,
                instruction=instruction,
                positive=positive,
                negatives=tuple(negatives[: settings.max_negatives]),
            )


def _by_identity(hits: Iterable[Hit]) -> dict[str, Passage]:
    return {hit.id or hit.contents: Passage(hit.id, hit.contents) for hit in hits}


def _explain_no_pairs(counts: collections.Counter[str]) -> str:
    if not counts["trajectories"] and counts["held_out_trajectories"]:
        remedy = "All are of evaluation questions: collect on other questions"
    elif not counts["correct_trajectories"] and counts["trajectories_without_gold_answers"]:
        remedy = (
            f"{counts['trajectories_without_gold_answers']} have no gold answers: "
            "convert them again with --questions"
        )
    elif not counts["correct_trajectories"]:
        remedy = "Use more questions or a stronger reasoner, or loosen --correct to f1 or any"
    elif not counts["searches"]:
        remedy = "The reasoner answered without searching: use harder questions"
    elif counts["searches_unjudged"] == counts["searches"]:
        remedy = "No critic judged them: collect with a critic, or give --index and gold answers"
    elif counts["searches_with_cut_positive"]:
        remedy = "The accepted passages were saved cut short: convert the run's training file"
    else:
        remedy = (
            "The critic accepted nothing: check its replies, and that the corpus has the answers"
        )
    return (
        f"No pair was mined: {counts['correct_trajectories']} of {counts['trajectories']} "
        f"trajectories pass --correct, with {counts['searches']} searches. {remedy}."
    )
