"""Which of a run's questions are trained on, which choose the model, and which are evaluated."""

import dataclasses
from collections.abc import Sequence

from criticr_jax.configs import RecipeSettings
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.question_files import read_questions
from criticr_jax.data.questions import Question
from criticr_jax.evaluation import answers
from criticr_jax.evaluation.intervals import FEWEST_QUESTIONS

_HELD_OUT_ONE_IN = 5
_ENOUGH_TO_VALIDATE, _MOST_TO_VALIDATE = 50, 1000


@dataclasses.dataclass(frozen=True)
class Split:
    training: list[Question]
    validation: list[Question]
    """Among the training questions. The agent runs on them, and they are never mined."""
    evaluation: list[Question]
    removed: int
    """Given for training, and dropped for being evaluation questions."""


def split_questions(config: RecipeSettings, *, trains: bool) -> Split:
    if not config.questions and (trains or not config.eval_questions):
        raise CriticrError("The setting questions is required: give --questions.")
    given = read_questions(config.questions or [], config)
    if config.eval_questions:
        evaluation = read_questions(config.eval_questions, config)
    else:
        evaluation = _among(given, _shuffled_texts(given)[::_HELD_OUT_ONE_IN])
    evaluated = {answers.normalize(question.question) for question in evaluation}
    training = [q for q in given if answers.normalize(q.question) not in evaluated]
    if trains and not training:
        raise CriticrError(
            "No question is left to train on, since evaluation questions are never mined. "
            "Give --questions that are not among the --eval-questions."
        )
    validation = _for_validation(training) if trains and config.select else []
    if trains and config.variants and not validation:
        raise CriticrError(
            "Variants are compared on validation questions. Remove --no-select, and give at "
            f"least {_HELD_OUT_ONE_IN * FEWEST_QUESTIONS} questions to train on."
        )
    removed = len(given) - len(training) if config.eval_questions else 0
    return Split(training, validation, evaluation, removed)


def _for_validation(training: Sequence[Question]) -> list[Question]:
    """A tenth, or for a few questions up to a fifth."""
    texts = _shuffled_texts(training)
    count = max(len(texts) // 10, min(len(texts) // 5, _ENOUGH_TO_VALIDATE))
    if count < FEWEST_QUESTIONS:
        return []
    return _among(training, texts[: min(count, _MOST_TO_VALIDATE)])


def _shuffled_texts(questions: Sequence[Question]) -> list[str]:
    texts = {answers.normalize(question.question) for question in questions}
    return sorted(texts, key=lambda text: fingerprint_values([text]))


def _among(questions: Sequence[Question], texts: Sequence[str]) -> list[Question]:
    chosen = set(texts)
    return [q for q in questions if answers.normalize(q.question) in chosen]
