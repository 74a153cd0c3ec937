"""The peer's search, at the best of its settings for the inputs at hand."""

import functools
import gc
import itertools
import math
from collections.abc import Callable
from pathlib import Path

import contenders
import mixtures
import numpy as np

Rank = Callable[[np.ndarray], np.ndarray]
"""From query vectors to their hits' rows."""

_RECALL, _TRIAL_SECONDS, _ROWS_AT_ONCE = 0.95, 0.3, 2**21


def fastest_encoder(
    model: str, queries: list[str], has_bfloat16: bool
) -> tuple[Callable[[list[str]], np.ndarray], dict]:
    """Returns the query encoder that is fastest on `queries`, and its settings."""
    import sentence_transformers
    import torch
    import unpadding

    def encode(loaded, size: int, texts: list[str]) -> np.ndarray:
        options = {"batch_size": size, "normalize_embeddings": True, "show_progress_bar": False}
        return loaded.encode_query(texts, **options).astype(np.float32)

    def load_model(dtype: str, unpadded: bool):
        loaded = sentence_transformers.SentenceTransformer(model, model_kwargs={"dtype": dtype})
        if unpadded:
            unpadding.enable_unpadding(loaded)
        return loaded

    variants = [("float32", False), ("bfloat16", False)][: 1 + has_bfloat16]
    if has_bfloat16 and torch.cuda.is_available() and len(queries) > 1:
        variants.append(("bfloat16", True))
    rates = {}
    for variant in variants:
        loaded = load_model(*variant)
        for size in (32, 256)[: 1 + (len(queries) > 32)]:
            rates[*variant, size] = _trial(functools.partial(encode, loaded, size), queries)
        del loaded
    dtype, unpadded, size = max(rates, key=rates.__getitem__)
    # The rejected variants must not count towards the peer's peak memory.
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    loaded = load_model(dtype, unpadded)
    details = {"dtype": dtype, "unpadded": unpadding.is_unpadded(loaded), "batch_size": size}
    return functools.partial(encode, loaded, size), details


def exact(vectors: Path, k: int) -> Rank:
    """Returns a brute-force search: PyTorch's in float16 on a GPU, and otherwise FAISS's."""
    import torch

    stored = np.load(vectors, mmap_mode="r")
    if not torch.cuda.is_available():
        flat = _faiss_index("Flat", stored.astype(np.float32))
        return lambda queries: flat.search(queries, k)[1]
    starts = range(0, len(stored), _ROWS_AT_ONCE)
    blocks = [torch.tensor(stored[at : at + _ROWS_AT_ONCE]).cuda().half() for at in starts]

    def rank(queries: np.ndarray) -> np.ndarray:
        asked = torch.tensor(queries).cuda().half()
        best = [(asked @ block.T).topk(k) for block in blocks]
        rows = torch.cat([part.indices + at for part, at in zip(best, starts, strict=True)], 1)
        indices = torch.cat([part.values for part in best], 1).topk(k).indices
        return rows.gather(1, indices).cpu().numpy()

    return rank


def fastest_approximate(vectors: Path, queries: np.ndarray, k: int) -> tuple[Rank, dict]:
    """Tries fast-scan IVF-PQ with refinement, and HNSW, each at its least effort for the recall."""
    import faiss

    stored, truth = (
        np.load(vectors).astype(np.float32),
        mixtures.true_neighbours(vectors, queries, k),
    )
    root, codes = round(math.sqrt(len(stored))), stored.shape[1] // 2
    efforts = np.unique(np.geomspace(1, 4096, 60).astype(int)).tolist()
    families = {
        f"IVF{lists},PQ{codes}x4fs,RFlat": [f"k_factor_rf={n},nprobe" for n in (2, 4, 8)]
        for lists in (root, 2 * root, 4 * root)
    } | {"HNSW32": ["efSearch"]}

    def rank(index, parameters: str, asked: np.ndarray) -> np.ndarray:
        faiss.ParameterSpace().set_index_parameters(index, parameters)
        return index.search(asked, k)[1]

    found = []
    for factory, ladders in families.items():
        index = _faiss_index(factory, stored)
        for ladder in ladders:
            for effort in efforts:
                search = functools.partial(rank, index, setting := f"{ladder}={effort}")
                pairs = zip(search(queries), truth, strict=True)
                recall = np.mean([*map(len, itertools.starmap(np.intersect1d, pairs))]) / k
                if recall >= _RECALL:
                    details = {"index": f"{factory} {setting}", "recall_in_tuning": recall}
                    found.append((_trial(search, queries), search, details))
                    break
        found = sorted(found, key=lambda trial: trial[0])[-1:]
    return found[0][1:]


def _faiss_index(factory: str, stored: np.ndarray):
    import faiss

    index = faiss.index_factory(stored.shape[1], factory, faiss.METRIC_INNER_PRODUCT)
    index.train(stored)
    index.add(stored)
    return index


def _trial(function: Callable, inputs) -> float:
    function(inputs)
    return contenders.rate(function, [inputs], _TRIAL_SECONDS)
