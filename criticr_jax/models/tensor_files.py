"""Finds a folder's weight files, and reads their tensors one at a time."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors

from criticr_jax.data.errors import CriticrError
from criticr_jax.models.torch_files import TorchFile

WEIGHT_FORMATS = (
    ("model.safetensors", "model-*.safetensors"),
    ("pytorch_model.bin", "pytorch_model-*.bin"),
)
"""Each format's single file and its shards, in order of preference."""


def weight_files(folder: Path) -> list[Path]:
    for patterns in WEIGHT_FORMATS:
        for pattern in patterns:
            if files := sorted(folder.glob(pattern)):
                return files
    raise CriticrError(
        f"{folder} has no model.safetensors or pytorch_model.bin. Save the model's weights into it."
    )


class StoredTensors(Mapping[str, np.ndarray]):
    """Reads a tensor at each look-up, so that a folder is never in memory whole."""

    def __init__(self, folder: Path) -> None:
        files = [
            TorchFile(path) if path.suffix == ".bin" else _SafetensorsFile(path)
            for path in weight_files(folder)
        ]
        self._files = {name: file for file in files for name in file.shapes}
        self.shapes = {name: file.shapes[name] for name, file in self._files.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._files[name].read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class _SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with safetensors.safe_open(path, "numpy") as file:
                names = file.keys()
                self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        except (OSError, safetensors.SafetensorError) as error:
            raise CriticrError(f"{path} is damaged ({error}). Download it again.") from None

    def read(self, name: str) -> np.ndarray:
        # Opened anew, since the pages of an open file stay in this process's memory once read.
        with safetensors.safe_open(self._path, "numpy") as file:
            try:
                return file.get_tensor(name)
            except (AttributeError, TypeError, safetensors.SafetensorError):
                raise CriticrError(
                    f"{self._path} stores {name} as {file.get_slice(name).get_dtype()}. "
                    "Use a model in float32, float16 or bfloat16."
                ) from None
