"""Searching, from text to hits, beside sentence-transformers with FAISS, or on a GPU with PyTorch.

Each side also times its search of ready vectors, since encoding the queries can hide that.
"""

import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import contenders
import hardware
import mixtures
import numpy as np
import peer_search
import processes
import workloads
from workspace import Workspace

from criticr_jax.data.corpus import read_corpus
from criticr_jax.data.question_files import read_questions
from criticr_jax.data.settings import CorpusFiles

QUERIES_IN_CALL = {"exact": 256, "scann": 1024, "one": 1}
K = 10
_QUERIES, _TUNING_QUERIES, _GENERATED_PASSAGES = 1024, 4000, 2000
_LEAST_SHARED = 0.9


@dataclasses.dataclass(frozen=True)
class Search:
    """The inputs of both sides of a search contest."""

    model: str
    corpus: Path
    vectors: Path
    queries: list[str]
    tuning: list[str]
    """Other queries, on which each side tunes its approximate index."""
    name: str
    out: Path
    device: hardware.Device
    kernels: str | None

    @property
    def calls(self) -> list[list[str]]:
        """The queries of each timed call."""
        size = QUERIES_IN_CALL[self.name]
        return [self.queries[at : at + size] for at in range(0, len(self.queries), size)][:64]


def add_options(parser) -> None:
    """Adds the options of these contests."""
    parser.add_argument("--vectors", type=Path, help="The corpus's under --model, if encoded.")
    parser.add_argument("--rows", type=int, help="Search so many mixtures of their vectors.")
    parser.add_argument("--queries", type=Path, nargs="+", help="Files of real questions.")
    parser.add_argument("--tuning-queries", type=Path, nargs="+", help="Others like them.")


def run_contests(names: Sequence[str], options, workspace: Workspace) -> Iterator[dict]:
    """Yields a result for each of `names`, as soon as it has run."""
    with workspace.report_failure("search"), tempfile.TemporaryDirectory() as scratch:
        prepared = _prepare(options, Path(scratch), workspace)
        for name in names:
            with workspace.report_failure(f"search-{name}"):
                yield _run_contest(dataclasses.replace(prepared, name=name), options, workspace)


def _run_contest(job: Search, options, workspace: Workspace) -> dict:
    if not _index_of(job).exists():
        processes.run_in_child(_build, job)
    ours, peer = processes.run_in_child(_ours, job), workspace.run_torch(_peer, job)
    hits = ours.pop("hits"), peer.pop("hits")
    query_vectors = ours.pop("query_vectors"), peer.pop("query_vectors")
    checks = {
        "shared_hits": _shared(*hits),
        "least_cosine": contenders.check_same_vectors(*query_vectors),
    }
    if job.name == "scann":
        for side, found, asked in zip((ours, peer), hits, query_vectors, strict=True):
            side["recall"] = _shared(found, workspace.run_torch(_true_hits, job, asked))
    # Random weights score all passages nearly alike, so rounding decides their order.
    if options.model and checks["shared_hits"] < _LEAST_SHARED:
        raise contenders.MismatchError(f"only {checks['shared_hits']:.0%} of the hits are the same")
    rows, width = np.load(job.vectors, mmap_mode="r").shape
    inputs = f"{options.model or 'random weights'}, {rows:,} x {width}"
    inputs += ", synthetic mixtures" * bool(options.rows)
    name = f"search-{job.name}"
    result = contenders.compare(name, job.device.name, inputs, "queries/s", ours, peer)
    encoding = hardware.operations_per_text(job.model, job.queries)
    scanning = 2 * rows * width * (job.name != "scann")
    return job.device.add_shares(result, encoding + scanning) | checks


def _shared(hits: list[list[str]], others: list[list[str]]) -> float:
    return float(np.mean([len({*a} & {*b}) / K for a, b in zip(hits, others, strict=True)]))


def _true_hits(job: Search, asked: np.ndarray) -> list[list[str]]:
    ids, found = _passage_ids(job), mixtures.true_neighbours(job.vectors, asked, K)
    return [[ids[row] for row in rows] for rows in found.tolist()]


def _passage_ids(job: Search) -> list[str]:
    return [passage.id for passage in read_corpus(CorpusFiles(corpus=job.corpus))]


def _prepare(options, directory: Path, workspace: Workspace) -> Search:
    model, corpus, vectors = workspace.get_model(options), options.corpus, options.vectors
    # The count 0 stands for all of --corpus, in its own order.
    count = 0 if corpus else options.passages or _GENERATED_PASSAGES
    if not corpus:
        texts = workloads.passages(count, options.lengths, None)
        workloads.write_corpus(corpus := directory / "corpus.jsonl", texts)
    if not vectors and not (vectors := workspace.get_vectors_path(model, count, options)).exists():
        processes.run_in_child(_encode_corpus, model, corpus, vectors, options.kernels)
    if options.rows:
        real, corpus, vectors = (corpus, vectors), directory / "many.jsonl", directory / "many.npy"
        workspace.run_torch(_write_mixtures, *real, options.rows, corpus, vectors)
    generated = workloads.queries(_QUERIES + _TUNING_QUERIES)
    queries = _sample(options.queries, _QUERIES) or generated[:_QUERIES]
    tuning = _sample(options.tuning_queries, _TUNING_QUERIES) or generated[_QUERIES:]
    return Search(
        model, corpus, vectors, queries, tuning, "", directory, workspace.device, options.kernels
    )


def _encode_corpus(model: str, corpus: Path, vectors: Path, kernels: str | None) -> None:
    import criticr_jax

    options = contenders.get_kernel_options(kernels)
    criticr_jax.encode(model=model, corpus=corpus, out=vectors, **options)


def _write_mixtures(*arguments) -> None:
    import torch

    mixtures.write(*arguments, device="cuda" if torch.cuda.is_available() else "cpu")


def _sample(files: list[Path] | None, count: int) -> list[str]:
    given = [q.question for q in read_questions(files, need_answers=False)] if files else []
    return np.random.default_rng(0).permutation(given)[:count].tolist()


def _index_of(job: Search) -> Path:
    return job.out / ("scann" if job.name == "scann" else "exact")


def _build(job: Search) -> None:
    import criticr_jax

    given = {"corpus": job.corpus, "vectors": job.vectors, "check_vectors": False}
    given |= contenders.get_kernel_options(job.kernels)
    if job.name == "scann":
        workloads.write_questions(questions := job.out / "tuning.jsonl", job.tuning)
        given["tuning_questions"] = questions
    criticr_jax.index(model=job.model, **given, kind=_index_of(job).name, out=_index_of(job))


def _ours(job: Search) -> dict:
    started = time.perf_counter()
    import criticr_jax
    from criticr_jax.retrieval.settings import OpenIndexSettings

    settings = OpenIndexSettings(**contenders.get_kernel_options(job.kernels))
    index = criticr_jax.Index(_index_of(job), settings)

    def search(queries: list[str]) -> list[list[str]]:
        return [[hit.id for hit in hits] for hits in index.search(queries, K)]

    dense = index._rank
    embed = functools.partial(dense._embedder.embed, kind="query")
    measured = _measure(job, started, search, embed, lambda vectors: dense._rank(vectors, K))
    return measured | contenders.jax_memory()


def _peer(job: Search) -> dict:
    started = time.perf_counter()
    ids = _passage_ids(job)
    embed, encoder = peer_search.fastest_encoder(job.model, job.calls[0], job.device.has_bfloat16)
    if job.name == "scann":
        rank, details = peer_search.fastest_approximate(job.vectors, embed(job.tuning), K)
    else:
        rank, details = peer_search.exact(job.vectors, K), {}

    def search(queries: list[str]) -> list[list[str]]:
        return [[ids[row] for row in rows] for rows in rank(embed(queries)).tolist()]

    details |= {"encoder": encoder}
    return _measure(job, started, search, embed, rank) | details | contenders.torch_memory()


def _measure(
    job: Search, started: float, search: Callable, embed: Callable, rank: Callable
) -> dict:
    hits = search(job.calls[0])
    ready = time.perf_counter()
    hits += [found for call in job.calls[1:] for found in search(call)]
    # Again, so that nothing which is done only once is left for the timed calls.
    search(job.calls[0])
    asked = list(map(embed, job.calls))
    # A call takes milliseconds on a GPU, so one second holds enough of them for a steady rate.
    least_seconds = 1 if job.device.is_accelerator else 3
    return {
        "query_vectors": np.concatenate(asked),
        "per_second": contenders.rate(search, job.calls, least_seconds),
        "per_second_from_vectors": contenders.rate(rank, asked, least_seconds),
        "start_seconds": ready - started,
        "hits": hits,
    } | contenders.host_memory()
