"""Mined pairs as a TFDS dataset of ArrayRecord files, which needs no TensorFlow.

TFDS describes the files. Its own encoding and decoding of examples are slow.
"""

import contextlib
import io
import itertools
import logging
from collections.abc import Iterator, Sequence

import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from tensorflow_datasets.proto import tf_example_pb2

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import Location
from criticr_jax.data.pairs import Pair
from criticr_jax.data.passages import Passage
from criticr_jax.data.storage import local_copy, publish

_NAME, _VERSION, _SPLIT = "critic_pairs", "1.0.0", "train"
_TEXTS = "question", "query", "instruction"
_PAIRS_AT_ONCE = 8192


def write_pair_dataset(pairs: Sequence[Pair], folder: Location) -> None:
    with publish(folder) as staging, local_and_quiet():
        (place := staging / _NAME / _VERSION).mkdir(parents=True)
        path, size = place / f"{_NAME}-{_SPLIT}.array_record-00000-of-00001", 0
        try:
            # One record to a group, as TFDS writes them, so that any one can be read alone.
            writer = ArrayRecordWriter(str(path), "group_size:1")
            for record in map(_to_record, pairs):
                writer.write(record)
                size += len(record)
            writer.close()
        except RuntimeError as error:
            raise CriticrError(
                f"{folder} could not be written ({error}). Check the disk, then repeat the command."
            ) from None
        passage = {"id": tfds.features.Text(), "contents": tfds.features.Text()}
        passages = {"positive": passage, "negatives": tfds.features.Sequence(passage)}
        tfds.folder_dataset.write_metadata(
            data_dir=place,
            features={name: tfds.features.Text() for name in _TEXTS} | passages,
            split_infos=[tfds.core.SplitInfo(_SPLIT, [len(pairs)], size)],
            check_data=False,
            description="Training pairs mined from a search agent's trajectories.",
            disable_shuffling=True,
        )


def read_pair_dataset(folder: Location, share: tuple[int, int] = (0, 1)) -> list[tuple[int, Pair]]:
    """With a `share` of (i, n), decodes the i-th of n runs of pairs. Each comes with its row."""
    with local_copy(folder / _NAME / _VERSION) as copy, local_and_quiet():
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        source = tfds.builder_from_directory(copy).as_data_source(_SPLIT, deserialize_method=raw)
        rows = range(*(len(source) * edge // share[1] for edge in (share[0], share[0] + 1)))
        batches = itertools.batched(rows, _PAIRS_AT_ONCE)
        records = (record for some in batches for record in source.__getitems__(list(some)))
        return list(zip(rows, map(_from_record, records), strict=True))


@contextlib.contextmanager
def local_and_quiet() -> Iterator[None]:
    """Keeps TFDS from asking cloud storage about our dataset, and off standard output."""
    gcs = tfds.core.utils.gcs_utils
    before, gcs._is_gcs_disabled = gcs._is_gcs_disabled, True
    tfds.disable_progress_bar()
    # It warns that a dataset is missing when asked to create it.
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)
        gcs._is_gcs_disabled = before


def _to_record(pair: Pair) -> bytes:
    columns = {
        "question": [pair.question],
        "query": [pair.query],
        "instruction": [pair.instruction],
    }
    for role, passages in (("positive", [pair.positive]), ("negatives", pair.negatives)):
        columns[f"{role}/id"] = [passage.id for passage in passages]
        columns[f"{role}/contents"] = [passage.contents for passage in passages]
    example = tf_example_pb2.Example()
    features = example.features.feature
    for name, texts in columns.items():
        features[name].bytes_list.value.extend([text.encode() for text in texts])
    return example.SerializeToString(deterministic=True)


def _from_record(record: bytes) -> Pair:
    features = tf_example_pb2.Example.FromString(record).features.feature

    def texts(name: str) -> Iterator[str]:
        return map(bytes.decode, features[name].bytes_list.value)

    def passages(role: str) -> tuple[Passage, ...]:
        return tuple(map(Passage, texts(f"{role}/id"), texts(f"{role}/contents")))

    return Pair(
        question=next(texts("question")),
        query=next(texts("query")),
        instruction=next(texts("instruction")),
        positive=passages("positive")[0],
        negatives=passages("negatives"),
    )
