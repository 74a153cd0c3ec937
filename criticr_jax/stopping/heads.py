"""The prediction head: a small network over a window of the latest iterations' features."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pydantic

from criticr_jax.stopping.features import FEATURES

Layers = Sequence[tuple[Any, Any]]
"""Kernels [networks, inputs, outputs] and biases [networks, 1, outputs], from NumPy or JAX."""


class Head(pydantic.BaseModel):
    """The mean of one or more networks that predict the same target."""

    features: tuple[str, ...]
    window: int
    means: list[float]
    spreads: list[float]
    """Of each input's observed values in training. Presence flags have 0 and 1."""
    layers: list[tuple[list[list[list[float]]], list[list[list[float]]]]]

    def __call__(
        self,
        values: np.ndarray,  # float [rows, FEATURES]
        numbers: np.ndarray,  # int [rows]
    ) -> np.ndarray:  # float [rows]
        inputs = windows(values, numbers, self.features, self.window)
        standard = standardize(inputs, np.array(self.means), np.array(self.spreads))
        return forward(self._arrays, standard).mean(0)

    @functools.cached_property
    def _arrays(self) -> Layers:
        return [(np.array(kernel), np.array(bias)) for kernel, bias in self.layers]


def windows(
    values: np.ndarray,  # float [rows, FEATURES]: each run's iterations in order, run after run
    numbers: np.ndarray,  # int [rows]: each row's iteration, from 1
    features: Sequence[str],
    window: int,
) -> np.ndarray:  # float [rows, window * features + window]
    """The slots, oldest first, and then a flag for each that says whether it is filled."""
    back = np.arange(window)[::-1]
    is_filled = numbers[:, None] > back
    earlier = np.maximum(np.arange(len(values))[:, None] - back, 0)
    slots = values[:, [FEATURES.index(name) for name in features]][earlier]
    slots = np.where(is_filled[..., None], slots, np.nan)
    return np.hstack([slots.reshape(len(values), window * len(features)), is_filled])


def standardize(inputs: np.ndarray, means: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """A missing value becomes 0, which is the mean of those observed."""
    return np.where(np.isfinite(inputs), (inputs - means) / spreads, 0)


def forward(
    layers: Layers,
    inputs: Any,  # float [rows, inputs]
) -> Any:  # float [networks, rows]
    for kernel, bias in layers[:-1]:
        inputs = inputs @ kernel + bias
        inputs = inputs * (inputs > 0)
    kernel, bias = layers[-1]
    return (inputs @ kernel + bias)[..., 0]
