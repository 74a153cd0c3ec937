"""The driver's own speed and memory: `criticr collect` against servers that answer at once."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import agent_script
import collect_contest
import scripted_server


def measure(count: int, model: str, folder: Path, flags: list[str]) -> dict:
    questions = collect_contest.write_questions(folder / f"{count}.jsonl", count)
    with scripted_server.serving(agent_script.Script(), model, "instant") as url:
        settings = {"questions": questions, "index": url, "out": folder / str(count)}
        settings |= {"reasoner": model, "reasoner-url": f"{url}/v1"}
        command = [sys.executable, "-m", "criticr_jax", "collect", "--json", *flags]
        command += [f"--{name}={value}" for name, value in settings.items()]
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            summary = json.load(child.stdout)
            resources = os.wait4(child.pid, 0)[2]
        seconds, served = time.perf_counter() - began, scripted_server.read_log(url)
    calls = sum(usage["calls"] for role, usage in summary["usage"].items() if role != "retriever")
    if (calls, summary["end_reasons"]) != (served["calls"], {"answer": count}):
        raise SystemExit(f"The driver reports {summary}, and the server {served}.")
    return {
        "questions": count,
        "llm_calls": calls,
        "seconds": round(seconds, 1),
        "calls_per_second": round(calls / seconds),
        "peak_mib": round(resources.ru_maxrss / 1024),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to collect.")
    parser.add_argument("--questions", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--tokenizer", help="A real model's, in place of the script's own.")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = options.tokenizer or f"{scratch}/tokenizer"
        if not options.tokenizer:
            agent_script.write_tokenizer(Path(model))
        for count in options.questions:
            print(json.dumps(measure(count, model, Path(scratch), flags)), flush=True)


if __name__ == "__main__":
    main()
