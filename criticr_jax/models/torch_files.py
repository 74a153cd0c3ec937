"""Reads the tensors that torch.save wrote, without PyTorch and without running the file's code.

The file is a zip of raw arrays and one pickle that describes them. A pickle can call only what it
looks up by name, and here the few names of a state dict give inert stand-ins.
"""

import collections
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from criticr_jax.data.errors import CriticrError

_STORAGE_TYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}


class _View(NamedTuple):
    """Offset and strides count elements."""

    dtype: str
    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Functions are made afresh, since a pickle can set attributes on whatever it holds.
        match module, name:
            case "collections", "OrderedDict":
                return lambda *items: collections.OrderedDict(*items)
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _View(
                    storage[0], storage[1], int(offset), tuple(map(int, shape)), tuple(strides)
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGE_TYPES:
                return _STORAGE_TYPES[name]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and pickled code is never run")

    def persistent_load(self, reference: Any) -> tuple[str, str]:
        _, dtype, key, *_ = reference
        if dtype not in _STORAGE_TYPES.values():
            raise pickle.UnpicklingError(f"it has a storage of type {dtype!r:.40}")
        return dtype, str(key)


class TorchFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        if not zipfile.is_zipfile(path):
            raise self._refusal("it is damaged, or in the format from before PyTorch 1.6")
        try:
            with zipfile.ZipFile(path) as archive:
                self._root = archive.namelist()[0].partition("/")[0]
                order = f"{self._root}/byteorder"
                if order in archive.namelist() and archive.read(order) != b"little":
                    raise ValueError("it is big-endian")
                with archive.open(f"{self._root}/data.pkl") as stream:
                    views = _Unpickler(stream).load()
        except Exception as error:  # a damaged pickle can raise any type
            raise self._refusal(error) from None
        if not isinstance(views, dict):
            raise self._refusal("it holds no state dict")
        self._views: dict[str, _View] = {str(name): view for name, view in dict.items(views)}
        for name, view in self._views.items():
            if not isinstance(view, _View):
                raise self._refusal(f"{name:.80} is not a tensor")
        self.shapes = {name: view.shape for name, view in self._views.items()}

    def read(self, name: str) -> np.ndarray:
        view = self._views[name]
        dtype = jnp.dtype(view.dtype)
        try:
            with zipfile.ZipFile(self._path) as archive:
                storage = archive.read(f"{self._root}/data/{view.key}")
            if not storage or math.prod(view.shape) * dtype.itemsize > len(storage):
                raise ValueError("it is larger than its storage")
            strides = [stride * dtype.itemsize for stride in view.strides]
            # NumPy refuses a view that reaches outside a buffer, unless the buffer is empty.
            return np.ndarray(view.shape, dtype, storage, view.offset * dtype.itemsize, strides)
        except (KeyError, TypeError, ValueError, OverflowError, zipfile.BadZipFile) as error:
            raise self._refusal(f"{name:.80}: {error}") from None

    def _refusal(self, cause: object) -> CriticrError:
        return CriticrError(
            f"{self._path} cannot be read ({cause}). "
            "Download it again, or save the model in the safetensors format."
        )
