"""Many synthetic vectors with the shape of real ones: mixtures of neighbouring passages."""

import json
from pathlib import Path

import numpy as np

from criticr_jax.data.corpus import read_corpus
from criticr_jax.data.settings import CorpusFiles

_NEIGHBOURS, _MIXED = 32, 3
_ROWS_AT_ONCE = 20_000


def write(
    real_corpus: Path,
    real_vectors: Path,
    rows: int,
    corpus: Path,
    vectors: Path,
    device: str = "cpu",
) -> None:
    """Each row mixes three of one passage's nearest neighbours, and takes that passage's text."""
    import torch

    real, random = np.load(real_vectors), np.random.default_rng(0)
    texts = [
        json.dumps(passage.contents) for passage in read_corpus(CorpusFiles(corpus=real_corpus))
    ]
    near = true_neighbours(real_vectors, real, _NEIGHBOURS, device)
    real = torch.tensor(real, dtype=torch.float32, device=device)
    mixed = np.lib.format.open_memmap(vectors, "w+", np.float16, (rows, real.shape[1]))
    with corpus.open("w") as stream:
        for start in range(0, rows, _ROWS_AT_ONCE):
            anchors = random.integers(len(real), size=min(_ROWS_AT_ONCE, rows - start))
            indices = random.permuted(near[anchors], axis=1)[:, :_MIXED]
            shares = random.dirichlet(np.ones(_MIXED), len(anchors)).astype(np.float32)
            block = torch.nn.functional.embedding_bag(
                torch.tensor(indices, device=device),
                real,
                per_sample_weights=torch.tensor(shares, device=device),
                mode="sum",
            )
            block = torch.nn.functional.normalize(block).half()
            mixed[start : start + len(block)] = block.cpu().numpy()
            stream.writelines(
                f'{{"id": {row}, "contents": {texts[anchor]}}}\n'
                for row, anchor in enumerate(anchors.tolist(), start)
            )
    mixed.flush()


def true_neighbours(vectors: Path, queries: np.ndarray, k: int, device: str = "cpu") -> np.ndarray:
    """By PyTorch's brute force, best first."""
    import torch

    stored, asked = np.load(vectors, mmap_mode="r"), torch.tensor(queries, device=device).float()
    rows, scores = asked.new_empty(len(asked), 0, dtype=torch.long), asked.new_empty(len(asked), 0)
    step = max(k, 2**27 // len(asked))
    for start in range(0, len(stored), step):
        block = torch.tensor(stored[start : start + step], device=device).float()
        best = (asked @ block.T).topk(min(k, len(block)))
        scores, indices = torch.cat([scores, best.values], 1).topk(k)
        rows = torch.cat([rows, best.indices + start], 1).gather(1, indices)
    return rows.cpu().numpy()
