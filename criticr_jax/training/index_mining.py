"""Completes mined pairs from the index: hard negatives, and the answers that a run missed."""

import collections
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence

from criticr_jax.data.pairs import Pair
from criticr_jax.data.passages import Passage
from criticr_jax.data.progress import progress
from criticr_jax.data.retriever import Hit, Retriever, search_all
from criticr_jax.evaluation import answers
from criticr_jax.training.settings import IndexMiningSettings

# Searched beyond the negatives that are wanted, to replace the hits that may be relevant.
_SPARE_HITS = 15
_SHARED_WORDS_OF_A_COPY = 0.7


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Draft:
    """A pair as far as its trajectory decides it."""

    question: str
    query: str
    instruction: str
    positive: Passage | None
    """None where it is to be the best hit that holds an answer."""
    negatives: tuple[Passage, ...]
    answers: tuple[str, ...]
    useful: tuple[int, ...]
    """Checksums of what the critic accepted, or the reasoner was given, anywhere in the run."""

    def pair(self, positive: Passage, negatives: Sequence[Passage]) -> Pair:
        return Pair(
            question=self.question,
            query=self.query,
            instruction=self.instruction,
            positive=positive,
            negatives=tuple(negatives),
        )


Completed = tuple[list[Pair], dict[str, int]]
"""The pairs, and counts of what the index gave."""


def checksum(text: str) -> int:
    return zlib.crc32(text.encode())


def complete_drafts(
    drafts: Sequence[Draft], index: Retriever, settings: IndexMiningSettings
) -> Completed:
    pairs, counts = [], collections.Counter[str]()
    for draft, hits in _with_hits(drafts, index, settings):
        positive, negatives = draft.positive, draft.negatives
        if positive is None:
            near = map(_as_passage, hits[: settings.answer_depth])
            positive = next((p for p in near if _holds_answer(p, draft)), None)
            counts["missed_answers_found" if positive else "missed_answers_not_found"] += 1
            negatives = tuple(p for p in negatives if p != positive)
        if positive is None:
            continue
        if settings.index_negatives:
            is_safe = functools.partial(_is_safe, positive=positive, draft=draft)
            rejected = tuple(filter(is_safe, negatives))
            texts = {passage.contents for passage in rejected}
            others = (p for p in map(_as_passage, hits) if p.contents not in texts and is_safe(p))
            added = tuple(itertools.islice(others, max(0, settings.index_negatives - len(texts))))
            counts["rejected_passages_spared"] += len(negatives) - len(rejected)
            counts["negatives_from_index"] += len(added)
            negatives = rejected + added
        pairs.append(draft.pair(positive, negatives))
    return pairs, dict(counts)


def _with_hits(
    drafts: Sequence[Draft], index: Retriever, settings: IndexMiningSettings
) -> Iterator[tuple[Draft, list[Hit]]]:
    for_negatives = settings.index_negatives and settings.index_negatives + _SPARE_HITS
    by_depth = collections.defaultdict(list)
    for draft in drafts:
        by_depth[max(for_negatives, 0 if draft.positive else settings.answer_depth)].append(draft)
    yield from ((draft, []) for draft in by_depth.pop(0, []))
    with progress("Searching for pairs", sum(map(len, by_depth.values()))) as advance:
        for depth, some in by_depth.items():
            lacks = [_lacks_passages(draft, settings.index_negatives) for draft in some]
            asking = list(itertools.compress(some, lacks))
            queries, instructions = [d.query for d in asking], [d.instruction for d in asking]
            found = search_all(index, queries, depth, instructions)
            for draft, asks in zip(some, lacks, strict=True):
                advance()
                yield draft, next(found) if asks else []


def _lacks_passages(draft: Draft, negatives: int) -> bool:
    if (positive := draft.positive) is None:
        return True
    return len({p.contents for p in draft.negatives if _is_safe(p, positive, draft)}) < negatives


def _as_passage(hit: Hit) -> Passage:
    return Passage(hit.id, hit.contents)


def _holds_answer(passage: Passage, draft: Draft) -> bool:
    return answers.contains_answer(passage.contents, draft.answers)


def _is_safe(passage: Passage, positive: Passage, draft: Draft) -> bool:
    """Whether nothing suggests that the passage is relevant. Corpora often hold near copies."""
    if checksum(passage.contents) in draft.useful or _holds_answer(passage, draft):
        return False
    words, others = ({*answers.normalize(p.contents).split()} for p in (passage, positive))
    return len(words & others) < _SHARED_WORDS_OF_A_COPY * len(words | others)
