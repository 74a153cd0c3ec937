"""ScaNN in parts: each covers a run of the corpus, and is built alone within a memory budget."""

import ctypes
import importlib.util
import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import Location
from criticr_jax.data.progress import progress
from criticr_jax.data.seals import damaged_file, publish_sealed
from criticr_jax.data.storage import remove, sizes_in
from criticr_jax.retrieval.shards import VectorShards

FOLDER = "scann"
TRAINING_ROWS = 100_000
SCANN_MISSING = "ScaNN is not installed. Installing criticr_jax on Linux includes it."


def scann_is_installed() -> bool:
    return importlib.util.find_spec("scann") is not None


def split_rows(rows: int, parts: int) -> list[range]:
    edges = (rows * part // parts for part in range(parts + 1))
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def leaf_count(spans: list[range]) -> int:
    return round(2 * math.sqrt(len(spans[0])))


def part_name(span: range) -> str:
    return f"{span.start}-{span.stop}"


def missing_parts(index: Location, spans: list[range]) -> list[int]:
    """The numbers of the parts to build. Damaged ones, and those of another split, are removed."""
    folder = index / FOLDER
    whole = {part_name(span) for span in spans if not damaged_file(folder / part_name(span))}
    for name in sizes_in(folder).keys() - whole:
        remove(folder / name)
    return [number for number, span in enumerate(spans) if part_name(span) not in whole]


def build_parts(shards: VectorShards, spans: list[range], numbers: Sequence[int]) -> None:
    with progress("Building ScaNN", len(numbers)) as advance:
        for number in numbers:
            _build(shards, spans[number], leaf_count(spans))
            # glibc would keep what ScaNN's threads freed, on top of the next part's budget.
            ctypes.CDLL("libc.so.6").malloc_trim(0)
            advance()


def load_part(folder: Path) -> Any:
    # ScaNN's own load_searcher would unpickle a file if the folder held one.
    assets = (folder / "scann_assets.pbtxt").read_text("utf-8")
    scann = _scann()
    try:
        return scann.ScannSearcher(scann.scann_pybind.ScannNumpy(str(folder.absolute()), assets))
    except (RuntimeError, ValueError) as error:
        raise CriticrError(
            f"{folder} cannot be read ({error}). Check the disk's free space, delete that "
            "folder and repeat the index command."
        ) from None


def _build(shards: VectorShards, span: range, leaves: int) -> None:
    scann, folder = _scann(), shards.folder / FOLDER / part_name(span)
    types = scann.scann_builder.ReorderType
    searcher = (
        scann.builder(shards.read(span.start, span.stop, "float32"), 10, "dot_product")
        .tree(
            leaves,
            leaves,
            training_sample_size=max(TRAINING_ROWS, 50 * leaves),
            spherical=True,
            soar_lambda=1.5,
        )
        .score_ah(2, anisotropic_quantization_threshold=0.2)
        .reorder(100, types.FLOAT32 if shards.storage == "float32" else types.BFLOAT16)
        .set_n_training_threads(os.cpu_count())
        .build()
    )
    with publish_sealed(folder) as staging:
        try:
            searcher.serialize(str(staging), relative_path=True)
        except RuntimeError as error:
            raise CriticrError(
                f"{folder} could not be written ({error}). Check the disk, then repeat the command."
            ) from None
        del searcher
        # A write that met a full disk can pass unreported.
        load_part(staging)


def _scann() -> Any:
    try:
        from scann.scann_ops.py import scann_ops_pybind
    except ImportError:
        raise CriticrError(f"{SCANN_MISSING} Elsewhere, index again with --kind exact.") from None
    return scann_ops_pybind
