"""Says in a sentence whether training helped."""

from collections.abc import Mapping, Sequence
from typing import Any

from criticr_jax.evaluation.intervals import FEWEST_QUESTIONS
from criticr_jax.evaluation.tables import Systems, with_interval

TRAINED_ALONE = "critic-embed"
# A gain is called absent once one of this size is ruled out.
_SMALLEST_OF_USE = 0.01

Selections = Sequence[Mapping[str, Any]]
"""What each round chose on the validation questions."""


def verdict_on_training(systems: Systems, selections: Selections = ()) -> str:
    if selections and not selections[0]["blend"]:
        return (
            "There is no gain from training: the base model found the answers of "
            f"{selections[0]['questions']:,} validation questions at least as well, so model/ has "
            "its weights."
        )
    if TRAINED_ALONE not in systems:
        return f"There is no verdict on training, since this run has no {TRAINED_ALONE} system."
    system = systems[TRAINED_ALONE]
    gain = system["gain"]["f1"]
    if gain["low"] is None:
        return (
            "There are too few evaluation questions to tell whether training helped: "
            f"each data set needs {FEWEST_QUESTIONS}."
        )
    if gain["low"] > 0:
        finding = "The gain from training is real"
    elif gain["high"] < 0:
        finding = "Training made the retriever worse, so keep the base model"
    elif gain["high"] < _SMALLEST_OF_USE:
        finding = "There is no gain from training"
    else:
        finding = "Any gain from training is too small to tell"
    change = with_interval(gain, "+.3f")
    return (
        f"{finding}: with no critic, F1 changes by {change} on {system['questions']:,} questions."
    )


def notes_on_selection(selections: Selections) -> list[str]:
    """For a run that was asked to select."""
    if not selections or not selections[-1]["candidates"]:
        return [
            "The trained model was kept without a comparison with the base model, which needs "
            f"{FEWEST_QUESTIONS} validation questions whose answer stands in a retrieved passage."
        ]
    if selections[1:] and not selections[-1]["blend"]:
        return [f"Round {len(selections)} gained nothing on validation, so the one before stands."]
    return []
