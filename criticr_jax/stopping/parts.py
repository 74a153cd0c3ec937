"""Splits the questions, so that nothing is chosen or reported on those that it was fitted to."""

from collections.abc import Collection, Sequence
from typing import Literal

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.stopping.runs import SavedRun

Part = Literal["regressors", "heads", "validation", "calibration", "test"]

FEWEST_QUESTIONS = 20
# Each takes its share of what the ones before it left, up to a number that is plenty.
_SHARES: dict[Part, tuple[float, int]] = {
    "test": (0.15, 5_000),
    "calibration": (0.4, 20_000),
    "validation": (0.25, 10_000),
    "heads": (0.4, 20_000),
}


def split_by_question(
    runs: Sequence[SavedRun], seed: int, without: Collection[Part]
) -> dict[str, Part]:
    left = sorted({run.question for run in runs}, key=lambda text: fingerprint_values([seed, text]))
    if len(left) < FEWEST_QUESTIONS:
        raise CriticrError(
            f"Only {len(left)} questions can be used, and fitting needs {FEWEST_QUESTIONS}. "
            "Collect more, with gold answers; a useful stopper takes a few thousand."
        )
    parts: dict[str, Part] = {}
    for part, (share, most) in _SHARES.items():
        count = 0 if part in without else min(most, round(share * len(left)))
        parts |= dict.fromkeys(left[:count], part)
        left = left[count:]
    return parts | dict.fromkeys(left, "regressors")
