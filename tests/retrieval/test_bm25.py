import math

import numpy as np
import pytest

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.retrieval.index import Index
from tests import tiny


def lucene_bm25(query, documents, k1=0.9, b=0.4):
    mean_length = np.mean([len(words) for words in documents])
    scores = np.zeros(len(documents))
    for word in query.split():
        holders = sum(word in words for words in documents)
        rarity = math.log(1 + (len(documents) - holders + 0.5) / (holders + 0.5))
        for row, words in enumerate(documents):
            count = words.count(word)
            scores[row] += rarity * count / (count + k1 * (1 - b + b * len(words) / mean_length))
    return scores


def test_scores_are_lucenes_and_only_passages_that_match_are_hits(corpus, passages, tmp_path):
    criticr_jax.index(kind="bm25", corpus=corpus, out=tmp_path / "index")
    index, queries = Index((tmp_path / "index").rename(tmp_path / "moved")), tiny.texts(5, 4, 3)
    for query, few, every in zip(
        queries, *(index.search(queries, k) for k in (3, 999)), strict=True
    ):
        expected = lucene_bm25(query, [text.split() for text in passages])
        assert few == every[:3] and len(every) == np.count_nonzero(expected)
        found = [(-hit.score, int(hit.id[1:])) for hit in every]
        assert found == sorted(found)
        np.testing.assert_allclose([-s for s, _ in found], expected[[r for _, r in found]], 1e-5)
    assert index.search(["unheard", "", "the"], 3) == [[], [], []]


def test_words_are_stemmed_in_the_language_and_damage_is_mended(tmp_path):
    texts = ["Die Häuser", "", "Vitamin D", "Vitamin C"]
    rows = [{"id": row, "contents": text} for row, text in enumerate(texts)]
    settings = {"kind": "bm25", "corpus": tiny.write_lines(tmp_path / "c.jsonl", rows)}
    settings |= {"out": tmp_path / "index", "language": "german"}
    with pytest.raises(CriticrError, match=r"no language 'klingon'.*german"):
        criticr_jax.index(**settings | {"language": "klingon"})
    criticr_jax.index(**settings)
    (tmp_path / "index/bm25/data.csc.index.npy").write_bytes(b"")
    with pytest.raises(CriticrError, match=r"data\.csc\.index\.npy is missing or was changed"):
        Index(tmp_path / "index")
    criticr_jax.index(**settings)
    found = Index(tmp_path / "index").search(["haus", "die", "vitamin c"], 1)
    assert [[hit.id for hit in hits] for hits in found] == [["0"], [], ["3"]]
