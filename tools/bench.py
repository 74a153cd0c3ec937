"""Times training, encoding, a stopper's regressor, search, reading and collecting beside peers.

A ratio above 1 means that criticr_jax is faster. By default it needs no network and no data.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import collect_contest
import model_contest
import processes
import read_contest
import search_contest
import speed_table
import workloads
from workspace import Workspace

_PEERS = model_contest.PEERS | {
    "search": search_contest.QUERIES_IN_CALL,
    "read": read_contest.PEERS,
    "collect": collect_contest.PEERS,
}
_NAMES = [f"{work}-{peer}" for work, peers in _PEERS.items() for peer in peers]
_REAL_INPUTS = "model", "corpus", "vectors", "queries", "tuning_queries"
_OPTIONS_OF_EVERY_ROW = "kernels", "compile_by_layer", "peers_only", "skip"
_NOTES = {
    "seconds_to_first_step": "first step ends at {:.1f} s",
    "first_step_seconds": "takes {:.1f} s",
    "warm_start_seconds": "warm start {:.0f} s",
    "warm_seconds_to_first_step": "warm first step ends at {:.1f} s",
    "warm_first_step_seconds": "takes {:.1f} s",
    "share_of_peak": "{:.0%} of peak",
    "share_waiting_for_input": "{:.2%} waiting for input",
    "per_second_from_vectors": "{:,.0f} from vectors",
    "recall": "recall {:.3f}",
}


def main() -> None:
    """Runs the benchmarks. The exit status is 1 if any failed, except by a lack of memory."""
    options, results = _parse_options(sys.argv[1:]), []
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(Path(scratch), options.peer_timeout)
        try:
            for row in _get_rows(options, workspace):
                _run_row(row, options, workspace, results)
        finally:
            if options.json:
                print(json.dumps(results, indent=1))
    summary = "\n".join(workspace.failures)
    if any("out of memory" not in failure for failure in workspace.failures):
        raise SystemExit(summary)
    if not (results or options.peers_only):
        raise SystemExit(
            summary or "None of those suits this device. On a CPU, name train-cached in full."
        )


def _get_rows(options: argparse.Namespace, workspace: Workspace) -> list[argparse.Namespace]:
    if options.table is None:
        return [options]
    try:
        arguments = speed_table.get_rows(workspace.device.is_accelerator, options.table)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    rows = list(map(_parse_options, arguments))
    for row in rows:
        inherited = _OPTIONS_OF_EVERY_ROW + _REAL_INPUTS * row.names[0].startswith("search")
        vars(row).update({name: getattr(options, name) for name in inherited})
    return rows


def _run_row(
    row: argparse.Namespace, options: argparse.Namespace, workspace: Workspace, results: list[dict]
) -> None:
    """Appends to `results`, and prints and saves each one at once."""
    started, first_index = time.perf_counter(), len(results)
    stream = sys.stderr if options.json else sys.stdout

    def save_results() -> None:
        if options.output:
            options.output.write_text(json.dumps(results, indent=1))

    for result in _results(row, workspace):
        results.append(result)
        _mark_fastest_peers(results[first_index:])
        describe = collect_contest.describe if "collect" in result["name"] else _describe
        print(describe(result), file=stream, flush=True)
        save_results()
    save_results()
    for result in results[first_index:]:
        if result.get("fastest_peer") == result["name"]:
            print(_describe_contest(result), file=stream, flush=True)
    print(f"The row took {time.perf_counter() - started:.0f} s.", file=sys.stderr, flush=True)


def _results(options: argparse.Namespace, workspace: Workspace) -> Iterator[dict]:
    names = _select_names(options.names or [""]) - _select_names(options.skip)
    chosen = {
        work: [peer for peer in peers if f"{work}-{peer}" in names]
        for work, peers in _PEERS.items()
    }
    if any(map(chosen.get, model_contest.PEERS)):
        yield from model_contest.run_contests(chosen, options, workspace)
    if options.peers_only:
        return
    if chosen["search"]:
        yield from search_contest.run_contests(chosen["search"], options, workspace)
    if chosen["read"]:
        with workspace.report_failure("read"):
            yield from read_contest.run_contests(chosen["read"], options, processes.run_in_child)
    if chosen["collect"]:
        yield from collect_contest.run_contests(chosen["collect"], options)


def _select_names(patterns: Sequence[str]) -> set[str]:
    """A full name selects itself alone. Anything else selects the names that start with it."""
    return {
        name
        for pattern in patterns
        for name in _NAMES
        if name == pattern or (pattern not in _NAMES and name.startswith(pattern))
    }


def _mark_fastest_peers(results: list[dict]) -> None:
    for result in results:
        if "contest" in result:
            rivals = [other for other in results if other.get("contest") == result["contest"]]
            result["fastest_peer"] = max(rivals, key=lambda other: other["peer"])["name"]


def _describe_contest(fastest: dict) -> str:
    line = f"{fastest['contest']}: {fastest['ratio']:.2f}x the fastest peer, {fastest['name']}"
    if fastest["failed_peers"]:
        line += f" (not measured: {', '.join(fastest['failed_peers'])})"
    return line


def _describe(result: dict) -> str:
    def side(details: dict) -> str:
        peak = details.get("peak_device_gib", details["peak_host_gib"])
        notes = [f"start {details['start_seconds']:.0f} s", f"{peak:.2f} GiB"]
        notes += [form.format(details[key]) for key, form in _NOTES.items() if details.get(key)]
        return f"{details['per_second']:,.2f} ({', '.join(notes)})"

    return (
        f"{result['name']:24} {result['ratio']:5.2f}x  {result['unit']}: "
        f"ours {side(result['our_details'])}, peer {side(result['peer_details'])}  "
        f"[{result['inputs']}; {result['device']}]"
    )


def _parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="Names or their starts, as encode-default or train."
    )
    parser.add_argument("--skip", nargs="+", default=[], metavar="NAME", help="Names to leave out.")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--output", type=Path, help="Also save the JSON here, after each result.")
    parser.add_argument(
        "--table",
        nargs="*",
        metavar="PART",
        help="Run these parts of this device's table, or all. A model and data serve its searches "
        f"alone. On a GPU: {', '.join(speed_table.GPU_PARTS)}. "
        f"On a CPU: {', '.join(speed_table.CPU_PARTS)}.",
    )
    parser.add_argument("--kernels", choices=["auto", "triton", "xla"], help="For our side.")
    parser.add_argument(
        "--peer-timeout", type=float, metavar="SECONDS", help="Fail a peer that takes longer."
    )
    parser.add_argument("--model", help="A mean-pooled BERT model, in place of random weights.")
    parser.add_argument("--size", choices=workloads.SIZES, help="Of the random model.")
    parser.add_argument("--corpus", type=Path, help="Real passages, in place of generated ones.")
    parser.add_argument("--lengths", choices=workloads.PASSAGE_LENGTHS, default="natural")
    parser.add_argument("--passages", type=int, help="How many to encode or read.")
    model_contest.add_options(parser)
    search_contest.add_options(parser)
    collect_contest.add_options(parser)
    options = parser.parse_args(arguments)
    for name in (*options.names, *options.skip):
        if not _select_names([name]):
            parser.error(f"No benchmark starts with {name}. There are: {', '.join(_NAMES)}.")
    if options.names and options.table is not None:
        parser.error("Give names or --table, not both. --skip leaves names out of a table.")
    if bool(options.queries) != bool(options.tuning_queries):
        parser.error("Give both --queries and --tuning-queries, or neither.")
    return options


if __name__ == "__main__":
    main()
