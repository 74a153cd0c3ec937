"""Scores an agent's trajectories, and compares any system's scores with a baseline's."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.data.paragraphs import is_paragraph_id
from criticr_jax.data.trajectories import Source, Trajectory
from criticr_jax.evaluation import answers, ranking
from criticr_jax.evaluation.intervals import Scores, estimate, estimate_each, paired_differences


@dataclasses.dataclass
class Scored:
    questions: dict[tuple[str, str], str] = dataclasses.field(default_factory=dict)
    measures: dict[str, dict[tuple[str, str], float]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(dict)
    )
    details: dict[str, Any] = dataclasses.field(default_factory=dict)


def score_trajectories(
    trajectories: Iterable[Trajectory], *, strict_yes_no: bool = False
) -> Scored:
    """A question with no answer scores 0, and is counted under its end reason.

    One with no gold answers cannot be right or wrong, and is left out of EM and F1.
    """
    scored = Scored()
    cost: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    end_reasons: collections.Counter[str] = collections.Counter()
    verdicts: collections.Counter[str] = collections.Counter()
    on_gold: collections.Counter[str] = collections.Counter()
    protocols, searches, searched_paragraphs, with_own_paragraphs = set(), 0, False, []
    imported: collections.Counter[tuple[str, str]] = collections.Counter()
    for run in trajectories:
        if run.source:
            _refuse_training_line(run.source)
            imported[run.dataset, run.question] += 1
        scored.questions[run.key] = run.question
        if golds := run.golden_answers:
            scored.measures["em"][run.key] = float(answers.exact_match(run.answer, golds))
            scored.measures["f1"][run.key] = answers.f1(
                run.answer, golds, strict_yes_no=strict_yes_no
            )
        committed = [hit.id for search in run.searches for hit in search.committed_passages]
        searched_paragraphs = searched_paragraphs or any(map(is_paragraph_id, committed))
        if run.gold_passage_ids:
            if is_paragraph_id(run.gold_passage_ids[0]):
                with_own_paragraphs.append(run.key)
            scored.measures["gold_recall"][run.key] = ranking.recall(
                committed, run.gold_passage_ids
            )
            on_gold.update(_verdicts_on_gold(run))
        for role, usage in run.usage.items():
            cost[role].update(dict(usage))
        end_reasons[run.end_reason] += 1
        verdicts.update(run.verdicts)
        protocols.add(run.protocol)
        searches += len(run.searches)
    # A question's own paragraphs are gold only in a corpus that is made of them.
    if with_own_paragraphs and not searched_paragraphs:
        on_gold.clear()
        for key in with_own_paragraphs:
            del scored.measures["gold_recall"][key]
        if not scored.measures["gold_recall"]:
            del scored.measures["gold_recall"]
    if not scored.questions:
        raise CriticrError("There are no trajectories to score. Run `criticr collect` first.")
    if not scored.measures:
        raise CriticrError(
            "No trajectory has gold answers, so none can be scored. "
            "Convert the files again with --questions, which supplies them."
        )
    doubts = {
        "questions_without_gold_answers": len(scored.questions)
        - len(scored.measures.get("em", {})),
        "repeated_questions": imported.total() - len(imported),
    }
    scored.details = {name: count for name, count in doubts.items() if count} | {
        "protocols": sorted(protocols),
        "searches": searches,
        "cost": {role: dict(counts) for role, counts in sorted(cost.items())},
        "end_reasons": dict(sorted(end_reasons.items())),
        "verdicts": dict(sorted(verdicts.items())),
        "verdicts_on_gold": dict(sorted(on_gold.items())),
    }
    return scored


def _verdicts_on_gold(run: Trajectory) -> Iterator[str]:
    """Each is named like `yes_gold` or `no_other`, by whether its attempt held a gold passage."""
    for attempt in (attempt for search in run.searches for attempt in search.attempts):
        if attempt.verdict in ("yes", "no") and not attempt.passages_cut:
            is_gold = any(hit.id in run.gold_passage_ids for hit in attempt.passages)
            yield f"{attempt.verdict}_{'gold' if is_gold else 'other'}"


def _refuse_training_line(source: Source) -> None:
    if source.layout == "critic-r-training":
        raise CriticrError(
            f"{source.file} is a training file, which holds correct runs alone, so its score "
            "would mean nothing. Convert the run's trajectory file by itself, and score that."
        )


def summarize(scored: Scored, baseline: Scored | None = None) -> dict[str, Any]:
    estimates = {name: estimate(scores) for name, scores in scored.measures.items()}
    sizes = collections.Counter(dataset for dataset, _ in scored.questions)
    datasets: dict[str, Any] = {name: {"questions": size} for name, size in sorted(sizes.items())}
    for name, scores in scored.measures.items():
        for dataset, found in estimate_each(scores).items():
            datasets[dataset][name] = found["mean"]
            datasets[dataset].setdefault("intervals", {})[name] = found
    summary: dict[str, Any] = {}
    for name, value in estimates.items():
        measure, _, k = name.partition("@")
        summary[measure] = summary.get(measure, {}) | {k: value["mean"]} if k else value["mean"]
    summary |= {"questions": len(scored.questions), "intervals": estimates, "datasets": datasets}
    if baseline is not None:
        differences = _differences(scored, baseline)
        summary["gain"] = {name: estimate(gains) for name, gains in differences.items()}
        for name, gains in differences.items():
            for dataset, found in estimate_each(gains).items():
                datasets[dataset].setdefault("gain", {})[name] = found
    return summary | scored.details


def _differences(scored: Scored, baseline: Scored) -> dict[str, Scores]:
    if unpaired := scored.questions.items() ^ baseline.questions.items():
        ids = sorted({question_id for (_, question_id), _ in unpaired})
        raise CriticrError(
            f"The two runs cover different questions ({name_some(ids)}), so they cannot be paired. "
            "Collect both on the same questions."
        )
    return {
        name: paired_differences(scores, baseline.measures[name])
        for name, scores in scored.measures.items()
        if scores.keys() == baseline.measures.get(name, {}).keys()
    }
