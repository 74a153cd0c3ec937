"""Hugging Face and TFDS data sets. Neither library runs a data set's own code here."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.data.formats.sources import Source
from criticr_jax.data.hub_timeouts import limit_hub_timeouts
from criticr_jax.data.rows import Batch, Place
from criticr_jax.data.storage import local_copy

_ROWS_AT_ONCE = 64


def hub_batches(source: Source) -> Iterator[Batch]:
    """The name is OWNER/NAME, OWNER/NAME/CONFIG or a folder."""
    limit_hub_timeouts()
    import datasets

    path = source.path
    name, config = (str(path), "") if path.is_dir() else ("/".join(path.parts[:2]), path.parts[2:])
    with _explaining(source):
        builder = datasets.load_dataset_builder(name, "/".join(config) or None)
        splits = builder.info.splits or builder.config.data_files or ()
        split = _choose_split(source, list(map(str, splits)))
        yield from _batches(source, datasets.load_dataset(name, builder.config.name, split=split))


def tfds_batches(source: Source) -> Iterator[Batch]:
    """By name, it is prepared in TFDS's own folder if it is not there yet."""
    import tensorflow_datasets as tfds

    from criticr_jax.data.pair_dataset import local_and_quiet

    with contextlib.ExitStack() as stack:
        stack.enter_context(_explaining(source))
        with local_and_quiet():
            if source.catalog and not source.path.is_dir():
                builder = tfds.builder(str(source.path), file_format="array_record")
                if not builder.is_prepared():
                    # Without looking for a prepared copy in cloud storage.
                    local = tfds.download.DownloadConfig(try_download_gcs=False)
                    builder.download_and_prepare(download_config=local)
            else:
                builder = tfds.builder_from_directory(stack.enter_context(local_copy(source.path)))
            rows = builder.as_data_source(split=_choose_split(source, list(builder.info.splits)))
        yield from _batches(source, map(_plain, rows))


def _choose_split(source: Source, splits: Collection[str]) -> str:
    if source.part in splits or (source.part and not splits):
        return str(source.part)
    if source.part is None and len(splits) == 1:
        return next(iter(splits))
    raise CriticrError(f"{source} names no split. After a colon, give one of: {name_some(splits)}.")


def _batches(source: Source, rows: Iterable[Any]) -> Iterator[Batch]:
    place, first = Place(str(source), "row"), 1
    for some in itertools.batched(rows, _ROWS_AT_ONCE):
        yield Batch(place, range(first, first := first + len(some)), some, dict)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@contextlib.contextmanager
def _explaining(source: Source) -> Iterator[None]:
    try:
        yield
    except CriticrError:
        raise
    except Exception as error:  # Neither library raises anything narrower.
        raise CriticrError(
            f"The data set {source} cannot be loaded ({' '.join(str(error).split()):.400}). Check "
            "its name, config and split, or download its files and give those."
        ) from None
