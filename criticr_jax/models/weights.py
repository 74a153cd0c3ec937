"""Moves weights between a folder's tensors and our modules, in both directions."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.models.architectures import read_architecture
from criticr_jax.models.encoder import Encoder
from criticr_jax.models.encoder_config import weight_shapes
from criticr_jax.models.layers import Linear
from criticr_jax.models.runtime import Compute
from criticr_jax.models.tensor_files import StoredTensors
from criticr_jax.models.tensor_names import TensorNames

Tensors = dict[str, np.ndarray]


def write_tensors(folder: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Writes `model.safetensors`, and checks it by reading it back."""
    folder.mkdir(parents=True, exist_ok=True)
    # safetensors scrambles a transposed array without a word.
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise CriticrError(
            f"{folder}/model.safetensors could not be written ({error}). "
            "Check the disk, then repeat the command."
        ) from None
    # It also creates the file readable by its owner alone.
    (folder / "model.safetensors").chmod(folder.stat().st_mode & 0o666)
    written = StoredTensors(folder)
    if wrong := [name for name in tensors if not np.array_equal(written[name], tensors[name])]:
        raise CriticrError(
            f"{folder}/model.safetensors does not read back as written ({name_some(wrong)}). "
            "Check the disk and export again."
        )


def load_linear(folder: Path, inputs: int, outputs: int) -> Linear:
    """The layer of a Dense module."""
    tensors = StoredTensors(folder)
    needed = {"linear.weight": (outputs, inputs)}
    if tensors.shapes not in (needed, needed | {"linear.bias": (outputs,)}):
        listed = name_some(f"{name} {shape}" for name, shape in tensors.shapes.items())
        raise CriticrError(
            f"{folder} holds the weights {listed}. Use a Dense module with "
            f"linear.weight {outputs, inputs} and linear.bias alone."
        )
    return _linear(tensors["linear.weight"], tensors.get("linear.bias"))


class StoredEncoder:
    """The encoder in a Hugging Face folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        architecture, self.config = read_architecture(folder)
        self._tensors = StoredTensors(folder)
        self._shapes = weight_shapes(self.config)

        def count_found(naming: TensorNames) -> int:
            return sum(naming.plain(name).startswith(naming.layer) for name in self._tensors)

        self._naming = max(architecture.namings, key=count_found)
        self._stored_names = {self._naming.plain(name): name for name in self._tensors}

    def load(self, compute: Compute, head_tensors: Iterable[str] = ()) -> Encoder:
        """Refuses a folder that lacks a tensor, or holds one that nothing would use."""
        self._check(head_tensors)
        weights = {}
        for ours, shape in self._shapes.items():
            # Filled in place and in the stored order, so that one tensor at most exists twice.
            if ours.endswith("kernel"):
                weights[ours] = np.empty((shape[0], *shape[:0:-1]), np.float32).swapaxes(1, 2)
            else:
                weights[ours] = np.empty(shape, np.float32)
            for name, part in self._parts(ours, weights[ours]):
                part[...] = self._read(name)
        return Encoder(self.config, weights, compute)

    def linear(self, name: str) -> Linear:
        """A layer of the task head."""
        return _linear(self._read(f"{name}.weight"), self._read(f"{name}.bias"))

    def with_weights_of(self, encoder: Encoder) -> Tensors:
        """All of the folder's tensors, under its own names, with the encoder's values."""
        tensors: Tensors = {}
        for ours in self._shapes:
            weight = np.asarray(functools.reduce(getattr, ours.split("."), encoder)[...])  # type: ignore[index]
            tensors |= {self._stored_names[name]: part for name, part in self._parts(ours, weight)}
        for name in self._tensors.keys() - tensors.keys():
            tensor = self._tensors[name]
            tensors[name] = tensor if tensor.dtype.kind in "iub" else tensor.astype(np.float32)
        return tensors

    def _parts(self, ours: str, weight: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Views of one of our weights, each named and shaped as the tensor that it stands for."""
        weight = weight.swapaxes(-1, -2) if ours.endswith("kernel") else weight
        stack = weight if ours.startswith("layers.") else weight[None]
        layers = self._naming.of_weight(ours, self.config.layers)
        for joined, names in zip(stack, layers, strict=True):
            uneven = "attention_in" in ours and len(names) > 1
            cuts = np.cumsum(self.config.attention_widths[:2]) if uneven else len(names)
            yield from zip(names, np.split(joined, cuts), strict=True)

    def _check(self, head_tensors: Iterable[str]) -> None:
        needed = {
            name: part.shape
            for ours, shape in self._shapes.items()
            for name, part in self._parts(ours, np.broadcast_to(0, shape))
        }
        stored = {plain: self._tensors.shapes[name] for plain, name in self._stored_names.items()}
        used, unused = {*needed, *head_tensors}, self._naming.unused
        faults = {
            "lacks": used - stored.keys(),
            "has leftover": {name for name in stored.keys() - used if not name.startswith(unused)},
            "has misshapen": {
                f"{name} {stored[name]} for {shape}"
                for name, shape in needed.items()
                if stored.get(name, shape) != shape
            },
        }
        if listed := [
            f"{fault} weights: {name_some(sorted(names))}"
            for fault, names in faults.items()
            if names
        ]:
            raise CriticrError(
                f"{self.folder} {', and '.join(listed)}. "
                "Give a model made for this job, with its own config.json."
            )

    def _read(self, name: str) -> np.ndarray:
        tensor = self._tensors[self._stored_names[name]]
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise CriticrError(
                f"{self.folder} stores {name} as {tensor.dtype}. Use a model that is not quantised."
            )
        return tensor


def _linear(weight: np.ndarray, bias: np.ndarray | None) -> Linear:
    return Linear(weight.astype(np.float32).T, None if bias is None else bias.astype(np.float32))
