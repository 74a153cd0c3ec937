"""`collect` beside the literal algorithm, each against a fresh scripted server."""

import argparse
import asyncio
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import agent_script
import literal_loop
import scripted_server
import transformers

import criticr_jax
from criticr_jax.agent import prompts
from criticr_jax.data.hub_timeouts import limit_hub_timeouts
from criticr_jax.data.trajectory_files import read_trajectories

PEERS = {
    "lock-step": "batches that run to their end",
    "refilled": "lock-step, with finished questions replaced at each turn",
    "unbatched": "each question by itself, with no barrier",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("collect")
    group.add_argument("--questions", type=int, default=1024)
    group.add_argument("--concurrency", type=int, default=256)
    group.add_argument("--acceptance", type=float, nargs="+", default=[0.7])
    group.add_argument("--turns", choices=agent_script.TURN_LENGTHS, default="r1-searcher")
    group.add_argument("--vllm", nargs=2, metavar=("URL", "MODEL"), help="For the simulated LLM.")


def write_questions(path: Path, count: int) -> Path:
    with path.open("w") as stream:
        for number in range(count):
            print(
                json.dumps({"question": agent_script.question(number), "answer": "?"}), file=stream
            )
    return path


def run_contests(peers: Sequence[str], options: argparse.Namespace) -> Iterator[dict]:
    with tempfile.TemporaryDirectory() as scratch:
        backend, model = options.vllm or ("simulated", f"{scratch}/tokenizer")
        if not options.vllm:
            agent_script.write_tokenizer(Path(model))
        for acceptance in options.acceptance:
            server = agent_script.Script(options.turns, acceptance), model, backend
            ours, our_transcripts = _measure(_ours, server, options)
            for peer in peers:
                theirs, transcripts = _measure(_literal, server, options, peer)
                identical = sum(map(str.__eq__, our_transcripts, transcripts))
                # Real batched decoding is not reproducible to the bit.
                if identical < options.questions and not options.vllm:
                    raise SystemExit(f"collect-{peer}: only {identical} transcripts are identical.")
                yield {
                    "name": f"collect-{peer}",
                    "device": f"vLLM with {model}" if options.vllm else "simulated server",
                    "inputs": f"{options.turns} lengths, acceptance {acceptance}",
                    "unit": "questions/h",
                    "ours": ours["per_hour"],
                    "peer": theirs["per_hour"],
                    "ratio": ours["per_hour"] / theirs["per_hour"],
                    "fewer_tokens": 1 - ours["completion_tokens"] / theirs["completion_tokens"],
                    "identical_transcripts": identical / options.questions,
                    "our_details": ours,
                    "peer_details": theirs,
                }


def describe(result: dict) -> str:
    return (
        f"{result['name']:24} {result['ratio']:5.2f}x  {result['unit']}: "
        f"ours {result['ours']:,.0f}, peer {result['peer']:,.0f}; "
        f"{result['fewer_tokens']:.1%} fewer new tokens, "
        f"{result['identical_transcripts']:.0%} identical  [{result['inputs']}; {result['device']}]"
    )


def _measure(contender, server: tuple, options: argparse.Namespace, *style) -> tuple[dict, list]:
    limit_hub_timeouts()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model := server[1])
    with scripted_server.serving(*server) as url, tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        transcripts = contender(url, model, tokenizer, Path(scratch), options, *style)
        seconds = time.perf_counter() - began
        details = {"seconds": seconds, "per_hour": 3600 * options.questions / seconds}
        return details | scripted_server.read_log(url), transcripts


def _ours(url: str, model: str, _, scratch: Path, options: argparse.Namespace) -> list[str]:
    criticr_jax.collect(
        questions=write_questions(scratch / "questions.jsonl", options.questions),
        index=url,
        reasoner=model,
        reasoner_url=f"{url}/v1",
        concurrency=options.concurrency,
        out=scratch / "out",
    )
    runs = sorted(read_trajectories([scratch / "out"]), key=lambda run: int(run.id))
    return [run.transcript.text for run in runs]


def _literal(url, model, tokenizer, _, options: argparse.Namespace, style: str) -> list[str]:
    runs = []
    for question in map(agent_script.question, range(options.questions)):
        message = {"role": "user", "content": prompts.SEARCH_R1.format(question=question)}
        prompt = tokenizer.apply_chat_template(
            [message], add_generation_prompt=True, tokenize=False
        )
        runs.append(literal_loop.Run(question, prompt))
    asyncio.run(literal_loop.run_literally(runs, url, model, options.concurrency, style))
    return [run.transcript for run in runs]
