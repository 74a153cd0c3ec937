"""The stopping rules, and the one decision that live runs and replay share."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import numpy as np
import pydantic

from criticr_jax.stopping.relations import Target

Predictions = Mapping[Target, np.ndarray]
"""Each is float [runs, iterations]."""
Firing = tuple[np.ndarray, np.ndarray]
"""At each iteration, whether the rule would stop, and which iteration's answer it would take."""


class FourState(pydantic.BaseModel, frozen=True):
    """The paper's. It stops on a good and useful step, or rolls back once a good run turns bad."""

    kind: Literal["four-state"] = "four-state"
    quality: float
    utility: float
    reads: ClassVar[tuple[Target, ...]] = ("quality", "utility")
    overrules_answers: ClassVar[bool] = True

    def fire(self, predicted: Predictions, numbers: np.ndarray) -> Firing:
        is_good = predicted["quality"] >= self.quality
        is_useful = predicted["utility"] >= self.utility
        marks = is_good & ~is_useful
        rolls_back = ~is_good & ~is_useful & np.logical_or.accumulate(marks, axis=1)
        first_mark = marks.argmax(1)[:, None] + 1
        return (is_good & is_useful) | rolls_back, np.where(rolls_back, first_mark, numbers)


class LittleToGain(pydantic.BaseModel, frozen=True):
    """Stops when the searches still to come are predicted to gain too little F1 each."""

    kind: Literal["gain"] = "gain"
    least_gain: float
    reads: ClassVar[tuple[Target, ...]] = ("gain", "remaining")
    overrules_answers: ClassVar[bool] = False

    def fire(self, predicted: Predictions, numbers: np.ndarray) -> Firing:
        return gain_per_search(predicted) < self.least_gain, numbers


class Cap(pydantic.BaseModel, frozen=True):
    kind: Literal["cap"] = "cap"
    searches: int
    reads: ClassVar[tuple[Target, ...]] = ()
    overrules_answers: ClassVar[bool] = False

    def fire(self, predicted: Predictions, numbers: np.ndarray) -> Firing:
        return numbers >= self.searches, numbers


Rule = Annotated[FourState | LittleToGain | Cap, pydantic.Field(discriminator="kind")]


class Description(pydantic.BaseModel):
    """What a fitted stopper runs live: its rule, and the feature sources that it reads."""

    name: str | None = None
    rule: Rule | None = None
    """None for a stopper that never stops."""
    sources: list[str] = []
    needs_local_index: bool = False


def gain_per_search(predicted: Predictions) -> np.ndarray:
    return predicted["gain"] / np.maximum(predicted["remaining"], 1)


def is_consulted(rule: Rule, has_answer: np.ndarray) -> np.ndarray:
    """Where the agent has just answered, only a rule that can roll back has anything to say."""
    return ~has_answer | rule.overrules_answers


def decide(
    rule: Rule,
    predicted: Predictions,
    consulted: np.ndarray,  # bool [runs, iterations]; False past a run's end
) -> tuple[np.ndarray, np.ndarray]:  # int [runs], twice
    """The iteration at which each run stops, and that of its answer. Both 0 if it never does."""
    numbers = np.broadcast_to(np.arange(1, consulted.shape[1] + 1), consulted.shape)
    fires, sources = rule.fire(predicted, numbers)
    fires = fires & consulted
    first, stops = fires.argmax(1), fires.any(1)
    return (first + 1) * stops, sources[np.arange(len(first)), first] * stops
