import msgspec
import numpy as np
import tensorflow_datasets as tfds

from criticr_jax.data import pair_dataset
from criticr_jax.data.pairs import Pair
from criticr_jax.data.passages import Passage

PAIRS = [
    Pair(
        question=f"frage {number} ä",
        query="中 \n",
        instruction="Find it." * (number % 2),
        positive=Passage("" if number else "p", f"text {number}"),
        negatives=tuple(Passage(str(other), "é" * other) for other in range(number % 3)),
    )
    for number in range(7)
]


def test_tfds_reads_what_we_write(tmp_path):
    pair_dataset.write_pair_dataset(PAIRS, tmp_path)
    with pair_dataset.local_and_quiet():
        builder = tfds.builder_from_directory(tmp_path / "critic_pairs/1.0.0")
        examples = list(builder.as_data_source(split="train"))
    for pair, example in zip(PAIRS, examples, strict=True):
        for name in ("question", "query", "instruction"):
            assert example[name].decode() == getattr(pair, name)
        for role, passages in (("positive", [pair.positive]), ("negatives", pair.negatives)):
            for field in ("id", "contents"):
                texts = [text.decode() for text in np.atleast_1d(example[role][field])]
                assert texts == [getattr(passage, field) for passage in passages]


def test_we_read_what_tfds_writes_in_several_shards(tmp_path, monkeypatch):
    """Up to version 0.3.0, its builder wrote the pairs."""
    text = tfds.features.Text()
    passage = {"id": text, "contents": text}
    features = dict.fromkeys(("question", "query", "instruction"), text)
    features |= {"positive": passage, "negatives": tfds.features.Sequence(passage)}

    class CriticPairs(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = "critic_pairs", tfds.core.Version("1.0.0")

        def _info(self):
            described = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=described, disable_shuffling=True)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return enumerate(msgspec.json.decode(msgspec.json.encode(PAIRS)))

    with pair_dataset.local_and_quiet():
        CriticPairs(data_dir=tmp_path, file_format="array_record").download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
        )
    assert len(list(tmp_path.glob("*/*/*.array_record-*"))) == 3
    monkeypatch.setattr(pair_dataset, "_PAIRS_AT_ONCE", 2)
    assert pair_dataset.read_pair_dataset(tmp_path) == list(enumerate(PAIRS))
    assert pair_dataset.read_pair_dataset(tmp_path, (1, 2)) == list(enumerate(PAIRS))[3:]
