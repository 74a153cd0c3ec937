"""Where arrays live: a share of the batch on each device, and the weights whole or in parts."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from criticr_jax.models.stacking import Part, join_parts

# The devices along the second axis hold one copy of the weights between them.
AXES = _COPY, _PART = "copy", "part"
_SPLIT = PartitionSpec(AXES)


@dataclasses.dataclass(frozen=True)
class Placement:
    mesh: Mesh | AbstractMesh

    @classmethod
    def on(cls, devices: Sequence[jax.Device], parts: int = 1) -> Self:
        # A process's devices are neighbours, so its share of a batch is one run of rows.
        ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
        return cls(Mesh(np.reshape(np.array(ordered), (-1, parts)), AXES))

    @property
    def devices(self) -> int:
        return self.mesh.size

    @property
    def everywhere(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def by_row(self) -> NamedSharding:
        return NamedSharding(self.mesh, _SPLIT)

    def own_rows(self, rows: int) -> slice:
        """Those that this process's devices hold, of an array split by row."""
        places = self.by_row.addressable_devices_indices_map((rows,)).values()
        spans = [range(rows)[place[0]] for place in places if place]
        return slice(min(span.start for span in spans), max(span.stop for span in spans))

    def shardings(self, state: Any) -> Any:
        """For the weights, or for any tree that mirrors them, as the optimiser's state does."""
        return jax.tree.map_with_path(
            lambda path, leaf: NamedSharding(self.mesh, self._spec(path, leaf)), state
        )

    def place_weights(self, weights: Any) -> Any:
        def place(weight: np.ndarray, sharding: NamedSharding) -> jax.Array:
            # A copy, since a CPU device would share the memory that a step then overwrites.
            return jax.make_array_from_callback(
                weight.shape, sharding, lambda index: np.array(weight[index], order="C")
            )

        return jax.tree.map(place, weights, self.shardings(weights))

    def place_batch(self, own_rows: Any) -> Any:
        return jax.tree.map(
            lambda rows: jax.make_array_from_process_local_data(self.by_row, rows), own_rows
        )

    def encode_streams(
        self, encode: Callable[..., jax.Array], weights: Any, streams: Any, seed: jax.Array | None
    ) -> jax.Array:
        """Runs `encode(weights, stream, seed)` per device, so token activations never move."""
        specs = jax.tree.map_with_path(self._spec, weights)

        def encode_own(own_weights: Any, own_streams: Any, seed: jax.Array | None) -> jax.Array:
            weights = jax.tree.map_with_path(_as_part, own_weights, specs)

            def encode_one(stream: Any) -> jax.Array:
                return encode(weights, stream, seed)

            if len(own_streams.token_ids) == 1:
                return encode_one(jax.tree.map(lambda stacked: stacked[0], own_streams))
            # Gradient caching: the loss sees every vector, and the backward pass encodes each
            # stream again, so that only one stream's activations exist at a time.
            vectors = jax.lax.map(jax.checkpoint(encode_one, prevent_cse=False), own_streams)
            return vectors.reshape(-1, *vectors.shape[2:])

        vectors = jax.shard_map(
            encode_own,
            mesh=self.mesh,
            in_specs=(specs, _SPLIT, PartitionSpec()),
            out_specs=_SPLIT,
            check_vma=False,
        )(weights, streams, seed)
        return jax.lax.with_sharding_constraint(vectors, self.everywhere)

    def sum_over_streams(
        self, measure: Callable[[Any, Any], jax.Array], weights: Any, batch: Any
    ) -> jax.Array:
        """Adds up `measure(weights, one stream's slice of the batch)`.

        No stream's loss needs another's outputs, so each is differentiated as it runs, and none
        is encoded twice.
        """
        specs = jax.tree.map_with_path(self._spec, weights)

        def measure_one(own_weights: Any, chunk: Any) -> jax.Array:
            return measure(jax.tree.map_with_path(_as_part, own_weights, specs), chunk)

        @jax.custom_vjp
        def total(own_weights: Any, chunks: Any) -> jax.Array:
            return jax.lax.map(functools.partial(measure_one, own_weights), chunks).sum()

        def total_and_gradient(own_weights: Any, chunks: Any) -> tuple[jax.Array, Any]:
            def add(sums: Any, chunk: Any) -> tuple[Any, None]:
                found = jax.value_and_grad(measure_one)(own_weights, chunk)
                return jax.tree.map(jnp.add, sums, found), None

            zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, own_weights)
            return jax.lax.scan(add, zeros, chunks)[0]

        total.defvjp(
            total_and_gradient,
            lambda gradient, scale: (jax.tree.map(lambda part: scale * part, gradient), None),
        )
        per_device = jax.shard_map(
            lambda own_weights, chunks: total(own_weights, chunks)[None],
            mesh=self.mesh,
            in_specs=(specs, _SPLIT),
            out_specs=_SPLIT,
            check_vma=False,
        )
        return per_device(weights, batch).sum()

    def _spec(self, path: Any, leaf: Any) -> PartitionSpec:
        """Splits matrices. Biases and norm scales are too small to be worth a collective."""
        parts = self.mesh.shape[_PART]
        if parts > 1 and leaf.ndim >= 2 and path[-1].key not in ("bias", "scale"):
            for axis in (leaf.ndim - 2, leaf.ndim - 1):
                if leaf.shape[axis] % parts == 0:
                    return PartitionSpec(*[None] * axis, _PART)
        return PartitionSpec()


def _as_part(path: Any, weight: jax.Array, spec: PartitionSpec) -> Any:
    """Layers are joined one at a time as they run; the rest, once for the step."""
    if not spec:
        return weight
    part = Part(weight, _PART, len(spec) - 1 - weight.ndim)
    return part if any(entry.key == "layers" for entry in path) else join_parts(part)
