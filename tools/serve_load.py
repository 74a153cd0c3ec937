"""Measures `criticr serve` under many one-query clients, beside `Index.search` in this process.

The server is the real command, in a process of its own. The clients are aiohttp's, each with its
own connection, and send the next query when the last is answered. They share this machine's cores
with the server. The two sides take turns, and each figure is the median of its rounds.
"""

import argparse
import asyncio
import contextlib
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import jax
import numpy as np
import workloads

import criticr_jax
from criticr_jax.data.question_files import read_questions
from criticr_jax.retrieval.index import Index
from criticr_jax.retrieval.protocol import read_key

# A query's neighbours in a batch change its vector's rounding, most of all in bfloat16.
_ROUNDING = 0.01


def measure(options: argparse.Namespace, work: Path) -> dict:
    folder, queries = options.index or _build_index(options, work), _queries(options)
    index, k = Index(folder), options.k
    sizes = sorted({min(size, len(queries)) for size in options.batch_sizes})
    local: dict[int, list[float]] = {size: [] for size in sizes}
    served, latencies, errors, agreement, client_cores = [], [], 0, [], []
    with _server(folder) as (url, summary):
        # The first round compiles whatever is left, and counts only for its errors.
        for counted in [False] + [True] * options.rounds:
            for size in sizes:
                started, expected = time.perf_counter(), []
                for start in range(0, len(queries), size):
                    expected += index.search(queries[start : start + size], k)
                local[size] += [len(queries) / (time.perf_counter() - started)] * counted
            # Or the clients would pause for collections of the other side's objects.
            gc.freeze()
            used = time.process_time()
            seconds, waits, replies = asyncio.run(_load(url, queries, k, options.clients))
            errors += replies.count(None)
            if counted:
                served.append(len(queries) / seconds)
                client_cores.append((time.process_time() - used) / seconds)
                latencies += waits
                pairs = zip(replies, expected, strict=True)
                agreement += [_compare(reply, hits) for reply, hits in pairs if reply is not None]
    best = max(sizes, key=lambda size: np.median(local[size]))
    percentiles = np.percentile(latencies, [50, 90, 99, 100]) * 1000
    return {
        "device": jax.local_devices()[0].device_kind,
        "cores": os.cpu_count(),
        "clients": options.clients,
        "queries": len(queries),
        "served_per_second": np.median(served),
        "in_process_per_second": np.median(local[best]),
        "ratio": np.median(served) / np.median(local[best]),
        "ratio_by_round": [round(a / b, 3) for a, b in zip(served, local[best], strict=True)],
        "best_batch_size": best,
        "mean_served_batch": summary["queries"] / max(summary["searches"], 1),
        "cores_used_by_clients": np.median(client_cores),
        "errors": errors,
        "same_hits": agreement.count("same") / max(len(agreement), 1),
        "different_beyond_rounding": agreement.count("different"),
        **dict(zip(("p50_ms", "p90_ms", "p99_ms", "max_ms"), percentiles, strict=True)),
    }


async def _load(url: str, queries: list[str], k: int, clients: int) -> tuple[float, list, list]:
    """The seconds in all, each query's seconds, and its hits, or None for an error."""
    waits, replies, rows = [], [None] * len(queries), iter(range(len(queries)))

    async def client(session: aiohttp.ClientSession) -> None:
        for row in rows:
            body = {"queries": [queries[row]], "topk": k, "return_scores": True}
            sent = time.perf_counter()
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with session.post(url, json=body, raise_for_status=True) as response:
                    (replies[row],) = (await response.json())["result"]
            waits.append(time.perf_counter() - sent)

    headers = {"Authorization": f"Bearer {key}"} if (key := read_key()) else {}
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        started = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(clients)))
        return time.perf_counter() - started, waits, replies


def _compare(reply: list[dict], hits: list) -> str:
    """Two passages may change places only if their scores are within rounding."""
    scores = [entry["score"] for entry in reply]
    if len(reply) != len(hits) or not np.allclose(scores, [h.score for h in hits], atol=_ROUNDING):
        return "different"
    documents = [{"id": hit.id, "contents": hit.contents} for hit in hits]
    return "same" if [entry["document"] for entry in reply] == documents else "near tie"


@contextlib.contextmanager
def _server(index: Path) -> Iterator[tuple[str, dict]]:
    """The URL, and a summary that is filled in once the server has stopped."""
    command = [sys.executable, "-m", "criticr_jax", "serve", "--index", index, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--json"], **pipes) as process:
        summary: dict = {}
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if found := re.search(r"http://\S+/retrieve", line):
                    break
            else:
                sys.exit("The server did not start.")
            log = threading.Thread(target=sys.stderr.writelines, args=[process.stderr])
            log.start()
            yield found[0], summary
        finally:
            process.terminate()
        summary |= json.load(process.stdout)
        log.join()


def _build_index(options: argparse.Namespace, work: Path) -> Path:
    model, corpus = options.model or work / "model", options.corpus or work / "corpus.jsonl"
    if not options.model:
        workloads.write_random_model(model, options.size)
    if not options.corpus:
        workloads.write_corpus(corpus, workloads.passages(options.passages, "natural", None))
    criticr_jax.index(model=model, corpus=corpus, out=work / "index")
    return work / "index"


def _queries(options: argparse.Namespace) -> list[str]:
    if not options.questions:
        return workloads.passages(options.queries, "query", None)
    real = read_questions(options.questions, need_answers=False)
    rows = np.random.default_rng(0).choice(len(real), options.queries, options.queries > len(real))
    return [real[row].question for row in rows]


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--index", type=Path, help="One that is already built.")
    parser.add_argument("--model", help="In place of random weights.")
    parser.add_argument("--size", choices=workloads.SIZES, default="minilm")
    parser.add_argument("--corpus", type=Path, help="Real passages, in place of generated ones.")
    parser.add_argument("--passages", type=int, default=2000, help="How many to generate.")
    parser.add_argument("--questions", type=Path, nargs="+", help="In place of generated queries.")
    parser.add_argument("--queries", type=int, default=4096, help="In each round.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--k", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[64, 256, 1024, 4096])
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


if __name__ == "__main__":
    chosen = _parse_options()
    # Two processes share the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(chosen, Path(scratch))
    figures = {name: round(x, 3) if isinstance(x, float) else x for name, x in figures.items()}
    lines = (f"{name}: {value}" for name, value in figures.items())
    print(json.dumps(figures) if chosen.json else "\n".join(lines))
    sys.exit(bool(figures["errors"] or figures["different_beyond_rounding"]))
