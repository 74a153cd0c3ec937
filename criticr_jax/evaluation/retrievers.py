"""Scores a retriever alone: against judged passages, or by whether it finds the answer."""

import itertools
from collections.abc import Iterable, Sequence
from typing import IO

import numpy as np

from criticr_jax.data.beir import Grades
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.paragraphs import is_paragraph_id
from criticr_jax.data.questions import Question
from criticr_jax.data.retriever import Hit, Retriever, search_all
from criticr_jax.data.trajectories import Trajectory
from criticr_jax.evaluation import answers, ranking
from criticr_jax.evaluation.systems import Scored


def with_gold_passages(questions: Iterable[Question]) -> list[tuple[Question, Grades]]:
    judged = [(q, dict.fromkeys(q.gold_passage_ids, 1)) for q in questions if q.gold_passage_ids]
    if not judged:
        raise CriticrError(
            "No question has metadata.gold_passage_ids, so retrieval cannot be scored. "
            "Add them, or score an agent's searches with --trajectories."
        )
    return judged


def score_rankings(
    retriever: Retriever,
    judged: Sequence[tuple[Question, Grades]],
    depths: Sequence[int],
    run_file: IO[bytes] | None = None,
) -> Scored:
    """Measures are named like `recall@10`."""
    scored, depth = Scored(), max(depths)
    if run_file and len({question.id for question, _ in judged}) < len(judged):
        raise CriticrError("Two data sets share an id. Write a run file for one at a time.")
    found = search_all(retriever, [question.question for question, _ in judged], depth)
    for (question, grades), hits in zip(judged, found, strict=True):
        # Some collections hold their queries as passages, and each would find itself.
        if any(_is_the_query(hit, question, grades) for hit in hits):
            (deeper,) = retriever.search([question.question], depth + 1)
            hits = [hit for hit in deeper if not _is_the_query(hit, question, grades)][:depth]
        key, ranked = question.key, [hit.id for hit in hits]
        gold = {passage for passage, grade in grades.items() if grade > 0}
        if hits and any(map(is_paragraph_id, gold)) and not any(map(is_paragraph_id, ranked)):
            raise CriticrError(
                f"The gold passages of question {question.id} are its own paragraphs, and this "
                "index holds another corpus. Index the question files themselves."
            )
        scored.questions[key] = question.question
        for k in depths:
            scored.measures[f"recall@{k}"][key] = ranking.recall(ranked[:k], gold)
            scored.measures[f"mrr@{k}"][key] = ranking.reciprocal_rank(ranked[:k], gold)
            scored.measures[f"ndcg@{k}"][key] = ranking.ndcg(ranked, grades, k)
        if run_file:
            run_file.write(_trec_lines(question.id, hits).encode())
    return scored


def findable_answers(run: Trajectory) -> list[str]:
    return list(filter(answers.is_findable, run.golden_answers))


def can_score(run: Trajectory) -> bool:
    return bool(run.searches and findable_answers(run))


def score_sub_queries(
    retriever: Retriever, trajectories: Iterable[Trajectory], depths: Sequence[int]
) -> Scored:
    """Searches again for each run's own queries. A run counts if any of them finds an answer."""
    scored, runs, queries, instructions, left_out = Scored(), [], [], [], 0
    for run in trajectories:
        if can_score(run):
            scored.questions[run.key] = run.question
            runs.append((run.key, findable_answers(run), len(run.searches)))
            queries += [search.query for search in run.searches]
            instructions += [search.first_instruction for search in run.searches]
        else:
            left_out += 1
    if not runs:
        raise CriticrError(
            "No trajectory has both a search and a gold answer other than yes or no. "
            "Convert the files again with --questions, which supplies answers."
        )
    found = search_all(retriever, queries, max(depths), instructions)
    for key, golds, searches in runs:
        ranks = [
            rank
            for hits in itertools.islice(found, searches)
            for rank, hit in enumerate(hits, 1)
            if answers.contains_answer(hit.contents, golds)
        ]
        for k in depths:
            scored.measures[f"answer_recall@{k}"][key] = float(any(rank <= k for rank in ranks))
    scored.details = {"searches": len(queries), "runs_left_out": left_out}
    return scored


def _is_the_query(hit: Hit, question: Question, grades: Grades) -> bool:
    return hit.id == question.id and question.question in hit.contents and hit.id not in grades


def _trec_lines(query_id: str, hits: Sequence[Hit]) -> str:
    """Scorers sort by float32 score and break ties by id, so each tie is moved just below."""
    lines, ceiling = [], np.float32(np.inf)
    for rank, hit in enumerate(hits, 1):
        for name in (query_id, hit.id):
            if name.split() != [name]:
                raise CriticrError(
                    f"A run file cannot hold the id {name!r:.60}, since spaces part its columns. "
                    "Give every query and passage an id with no space, or leave --run-file out."
                )
        ceiling = min(np.float32(hit.score), np.nextafter(ceiling, np.float32(-np.inf)))
        lines.append(f"{query_id} Q0 {hit.id} {rank} {float(ceiling):.9g} criticr\n")
    return "".join(lines)
