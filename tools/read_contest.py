"""Reading a corpus into passages, beside the `datasets` library's first load of the same file."""

import csv
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import contenders
import workloads

PEERS = {
    "flashrag": ("corpus.jsonl", "json"),
    "gzip": ("corpus.jsonl.gz", "json"),
    "beir": ("beir.jsonl", "json"),
    "tsv": ("corpus.tsv", "csv"),
    "parquet": ("corpus.parquet", "parquet"),
}
_DISTINCT_TEXTS, _CHECKED_ONE_IN = 20_000, 997


def run_contests(names: Sequence[str], options, in_child: Callable) -> Iterator[dict]:
    texts = workloads.passages(_DISTINCT_TEXTS, options.lengths, options.corpus)
    count = options.passages or 200_000
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            path, loader = Path(scratch, PEERS[name][0]), PEERS[name][1]
            in_child(_write, path, texts, count)
            ours, peer = in_child(_ours, path), in_child(_peer, path, loader)
        if ours.pop("sample") != peer.pop("sample"):
            raise SystemExit(f"read-{name}: the passages differ.")
        for side in (ours, peer):
            side["per_second"] = count / side["seconds"]
        inputs = f"{count:,} passages"
        yield contenders.compare(f"read-{name}", "cpu", inputs, "passages/s", ours, peer)


def _write(path: Path, texts: Sequence[str], count: int) -> None:
    import fsspec
    import pyarrow.parquet

    def rows(start: int = 0, stop: int = count) -> Iterator[dict]:
        for number in range(start, min(stop, count)):
            title, text = f"Title {number}", texts[number % len(texts)].replace("\n", " ")
            if path.name.startswith("corpus.jsonl"):
                yield {"id": str(number), "contents": f"{title}\n{text}"}
            else:
                yield {
                    "_id" if "beir" in path.name else "id": str(number),
                    "text": text,
                    "title": title,
                }

    if path.suffix == ".parquet":
        schema = pyarrow.Table.from_pylist(list(rows(0, 1))).schema
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for at in range(0, count, len(texts)):
                writer.write(pyarrow.Table.from_pylist(list(rows(at, at + len(texts)))))
        return
    with fsspec.open(path, "wt", compression="infer", encoding="utf-8", newline="") as stream:
        if path.suffix == ".tsv":
            table = csv.DictWriter(stream, ["id", "text", "title"], delimiter="\t")
            table.writeheader()
            table.writerows(rows())
        else:
            stream.writelines(json.dumps(row) + "\n" for row in rows())


def _ours(path: Path) -> dict:
    """To the last passage as Python strings, with the check for repeated ids."""
    started = time.perf_counter()
    import pyarrow.parquet  # noqa: F401

    from criticr_jax.data.corpus import read_corpus
    from criticr_jax.data.settings import CorpusFiles

    files, ready = CorpusFiles(corpus=path), time.perf_counter()
    sample = list(itertools.islice(read_corpus(files), 0, None, _CHECKED_ONE_IN))
    return _measured(started, ready) | {"sample": [p.contents.split() for p in sample]}


def _peer(path: Path, loader: str) -> dict:
    """To its Arrow cache, with no Python string made."""
    started = time.perf_counter()
    import datasets

    datasets.config.HF_HUB_OFFLINE = True
    datasets.disable_progress_bars()
    options, ready = {"sep": "\t"} if loader == "csv" else {}, time.perf_counter()
    loaded = datasets.load_dataset(
        loader, data_files=str(path), cache_dir=str(path.with_name("cache")), **options
    )["train"]
    measured = _measured(started, ready)
    rows = loaded.select(range(0, len(loaded), _CHECKED_ONE_IN))
    texts = (row.get("contents") or f"{row['title']} {row['text']}" for row in rows)
    return measured | {"sample": [text.split() for text in texts]}


def _measured(started: float, ready: float) -> dict:
    times = {"seconds": time.perf_counter() - ready, "start_seconds": ready - started}
    return times | contenders.host_memory()
