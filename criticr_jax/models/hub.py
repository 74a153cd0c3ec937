"""Finds a model's folder, on disk, on gs:// or on the Hugging Face hub.

A download has two steps, so that a model that cannot be run is refused before its weights come.
"""

import atexit
import contextlib
import functools
import glob
from collections.abc import Iterable, Sequence
from pathlib import Path

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import read_json
from criticr_jax.data.hub_timeouts import limit_hub_timeouts
from criticr_jax.data.locations import to_location
from criticr_jax.data.storage import local_copy
from criticr_jax.models.architectures import read_architecture
from criticr_jax.models.tensor_files import WEIGHT_FORMATS
from criticr_jax.models.tokens import TOKENIZER_FILES

_DESCRIPTION_FILES = ("modules.json", "*config.json", "config_sentence_transformers.json")


def find_model(name: str, *, weights: bool = True) -> Path:
    """Takes a folder, a hub name, or `name@revision`.

    Without `weights`, the hub gives only the small JSON files that `describe` reads.
    """
    folder = _local_folder(name) or _download(name, name.partition("@")[2], _DESCRIPTION_FILES)
    if weights:
        read_architecture(folder)
        fetch_weights(name, folder, folder)
    return folder


def fetch_weights(name: str, folder: Path, transformer: Path, heads: Iterable[Path] = ()) -> None:
    """Completes those parts of the folder that `find_model` gave."""
    if not is_hub_name(name):
        return
    fetch_tokenizer(name, folder, transformer)
    lacking = [transformer, *heads]
    for files in WEIGHT_FORMATS:
        if lacking:
            _fetch(name, folder, lacking, files)
        lacking = [part for part in lacking if not any(any(part.glob(file)) for file in files)]


def fetch_tokenizer(name: str, folder: Path, transformer: Path) -> None:
    if is_hub_name(name):
        code = ["*.py"] if has_own_code(transformer) else []
        _fetch(name, folder, [transformer], [*TOKENIZER_FILES, *code])


def is_hub_name(name: str) -> bool:
    return _local_folder(name) is None


def has_own_code(transformer: Path) -> bool:
    """Other libraries need that code to open an export, so it is copied. It is never run."""
    return bool(read_json(transformer / "config.json").get("auto_map"))


def _local_folder(name: str) -> Path | None:
    if name.startswith("gs://"):
        return _copy_from_bucket(name)
    path = Path(name).expanduser()
    return path if path.is_dir() else None


@functools.cache
def _copy_from_bucket(url: str) -> Path:
    """The copy lasts as long as this process."""
    if not (folder := to_location(url)).is_dir():
        raise CriticrError(f"The model {url} does not exist. Check the path.")
    copies = contextlib.ExitStack()
    atexit.register(copies.close)
    return copies.enter_context(local_copy(folder))


def _fetch(name: str, folder: Path, parts: Iterable[Path], files: Sequence[str]) -> None:
    # With a file that is known to exist, since the hub's client warns when nothing matches.
    patterns = [
        Path(glob.escape(str(part.relative_to(folder))), file).as_posix()
        for part in parts
        for file in ("config.json", *files)
    ]
    # A snapshot's folder is named for its commit, which the branch may since have left.
    _download(name, folder.name, patterns)


def _download(name: str, revision: str, patterns: Sequence[str]) -> Path:
    limit_hub_timeouts()
    import huggingface_hub.errors

    try:
        folder = huggingface_hub.snapshot_download(
            name.partition("@")[0],
            revision=revision or None,
            allow_patterns=list(patterns),
            ignore_patterns=["onnx/*", "openvino/*"],
        )
    except (OSError, ValueError, huggingface_hub.errors.HfHubHTTPError) as error:
        cause = str(error).strip().splitlines()[0]
        raise CriticrError(
            f"The model {name} is not a folder, and the hub does not give it ({cause}). "
            "Check the name, or download the model and give its folder."
        ) from None
    return Path(str(folder))
