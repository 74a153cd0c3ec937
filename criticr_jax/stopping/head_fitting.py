"""Fits many heads at once, as one stack of networks that each see their own inputs."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from criticr_jax.models.runtime import compile_function
from criticr_jax.stopping.features import FAMILIES, FEATURES
from criticr_jax.stopping.heads import Head, Layers, forward, standardize, windows
from criticr_jax.stopping.relations import Target

_WIDTHS, _MOST_EPOCHS, _PATIENCE = (16, 8, 1), 300, 15
_FOLDS, _MOST_NETWORKS = 10, 5
# Each network passes over its own fold, which leaves it 256 rows of a batch.
_BATCH = 256 * _FOLDS // (_FOLDS - 1)
# As the spread of an input that never varied in training, so that it counts for nothing later.
_NEVER_VARIED = 1e30
_OPTIMIZER = optax.chain(optax.add_decayed_weights(1e-3), optax.adam(1e-3))
# What continuing gains is so small that the penalty on weights would flatten it, unscaled.
_SCALED: tuple[Target, ...] = ("gain", "remaining")


@dataclasses.dataclass(frozen=True)
class Wanted:
    features: tuple[str, ...]
    window: int
    target: Target

    @property
    def networks(self) -> int:
        """One, as in the paper. With a faint target or many inputs, one fit is partly chance."""
        is_wide = not set(self.features).isdisjoint(FAMILIES["question"])
        return (
            _MOST_NETWORKS if self.target == "gain" or (is_wide and self.target == "quality") else 1
        )


def fit_heads(
    wanted: Sequence[Wanted],
    values: np.ndarray,  # float [rows, FEATURES], of whole runs
    numbers: np.ndarray,  # int [rows]
    questions: np.ndarray,  # int [rows]
    targets: Mapping[Target, np.ndarray],  # float [rows]; NaN where unknown
    seed: int,
) -> dict[Wanted, Head]:
    random, widest = np.random.default_rng(seed), max(head.window for head in wanted)
    used = [name for name in FEATURES if any(name in head.features for head in wanted)]
    inputs = windows(values, numbers, used, widest)
    numbered = np.unique(questions, return_inverse=True)[1]
    folds = random.permutation(numbered.max() + 1)[numbered] % _FOLDS
    means, spreads = _moments(inputs)
    means[-widest:], spreads[-widest:] = 0, 1
    scales = {
        target: _moments(known[:, None]) if target in _SCALED else (np.zeros(1), np.ones(1))
        for target, known in targets.items()
    }
    networks = [head for head in wanted for _ in range(head.networks)]
    own_folds = np.concatenate([np.arange(head.networks) for head in wanted])
    columns = {head: _columns(head, used, widest) for head in wanted}
    sees = np.array([np.isin(np.arange(inputs.shape[1]), columns[head]) for head in networks])
    goals = np.array(
        [(targets[h.target] - scales[h.target][0]) / scales[h.target][1] for h in networks]
    )
    standard = standardize(inputs, means, spreads).astype(np.float32)
    layers = _train(standard, goals.astype(np.float32), sees, folds, own_folds, random)

    def take(head: Wanted) -> Head:
        own = np.array([network == head for network in networks])
        (kernel, bias), *hidden, last = ((kernel[own], bias[own]) for kernel, bias in layers)
        mean, spread = scales[head.target]
        spread = spread * (spread < _NEVER_VARIED)
        kept = (
            (kernel[:, columns[head]], bias),
            *hidden,
            (last[0] * spread, last[1] * spread + mean),
        )
        return Head(
            features=head.features,
            window=head.window,
            means=means[columns[head]].tolist(),
            spreads=spreads[columns[head]].tolist(),
            layers=[(kernel.tolist(), bias.tolist()) for kernel, bias in kept],
        )

    return {head: take(head) for head in wanted}


def _moments(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the observed values."""
    observed = np.ma.masked_invalid(columns.astype(np.float64))
    means, spreads = observed.mean(0).filled(0), observed.std(0).filled(0)
    return means, np.where(spreads > 1e-6 * np.abs(means), spreads, _NEVER_VARIED)


def _columns(head: Wanted, used: Sequence[str], widest: int) -> list[int]:
    """Where a head's inputs are among those of the widest window over all features."""
    slots = range(widest - head.window, widest)
    values = [slot * len(used) + used.index(name) for slot in slots for name in head.features]
    return values + [widest * len(used) + slot for slot in slots]


def _train(
    inputs: np.ndarray,  # float32 [rows, inputs]
    goals: np.ndarray,  # float32 [networks, rows]
    sees: np.ndarray,  # bool [networks, inputs]
    folds: np.ndarray,  # int [rows]
    own_folds: np.ndarray,  # int [networks]: the one that each validates on
    random: np.random.Generator,
) -> Layers:
    """Each network keeps the weights of its own best epoch, and has its own patience."""
    best, count = _initial_layers(sees, random), folds.max() + 1
    # Too few questions to spare a fold are all trained on, and stand in for one.
    trains = (folds != own_folds[:, None]) | (count < _FOLDS)
    members = [
        np.flatnonzero((folds == fold) | (count < _FOLDS)) for fold in range(own_folds.max() + 1)
    ]
    checked = np.array([np.resize(rows, max(map(len, members))) for rows in members])
    data = jax.device_put((inputs, goals, np.where(trains, goals, np.nan), sees[..., None]))
    state, run_epoch = (best, _OPTIMIZER.init(best)), compile_function(_epoch)
    least, waited = np.full(len(sees), np.inf), np.zeros(len(sees), int)
    size = min(_BATCH, len(inputs))
    for _ in range(_MOST_EPOCHS):
        batches = np.resize(random.permutation(len(inputs)), (-(-len(inputs) // size), size))
        state, by_fold = run_epoch(state, data, batches, checked)
        losses = np.asarray(by_fold)[own_folds, np.arange(len(sees))]
        improves = (losses < least) & (waited < _PATIENCE)
        least, waited = np.where(improves, losses, least), np.where(improves, 0, waited + 1)
        for kept, latest in zip(jax.tree.leaves(best), jax.tree.leaves(state[0]), strict=True):
            kept[improves] = np.asarray(latest)[improves]
        if waited.min() >= _PATIENCE:
            break
    return best


def _initial_layers(sees: np.ndarray, random: np.random.Generator) -> Layers:
    def layer(inputs: int, outputs: int, fan_in: Any) -> tuple[np.ndarray, np.ndarray]:
        kernel, bias = (random.uniform(-1, 1, (len(sees), n, outputs)) for n in (inputs, 1))
        return np.float32(kernel / np.sqrt(fan_in)), np.float32(bias / np.sqrt(fan_in))  # type: ignore[return-value]

    first = layer(sees.shape[1], _WIDTHS[0], sees.sum(1)[:, None, None])
    return [first, *(layer(a, b, a) for a, b in itertools.pairwise(_WIDTHS))]


def _epoch(state: Any, data: Any, batches: jax.Array, checked: jax.Array) -> tuple[Any, jax.Array]:
    inputs, all_goals, training_goals, sees = data

    def losses(layers: Layers, goals: jax.Array, rows: jax.Array) -> jax.Array:  # [networks]
        (kernel, bias), *rest = layers
        errors = forward([(kernel * sees, bias), *rest], inputs[rows]) - goals[:, rows]
        known = ~jnp.isnan(goals[:, rows])
        return jnp.sum(jnp.where(known, errors, 0) ** 2, 1) / jnp.maximum(known.sum(1), 1)

    def step(state: Any, rows: jax.Array) -> tuple[Any, None]:
        layers, moments = state
        gradients = jax.grad(lambda layers: losses(layers, training_goals, rows).sum())(layers)
        changes, moments = _OPTIMIZER.update(gradients, moments, layers)
        return (optax.apply_updates(layers, changes), moments), None

    state = jax.lax.scan(step, state, batches)[0]
    return state, jax.lax.map(functools.partial(losses, state[0], all_goals), checked)
