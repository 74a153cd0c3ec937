"""The commands that wrote `release_0_4_0/`, and that tests repeat on a copy of it.

Paths are relative to that directory. Only the public API is used, so any release can run this.
"""

import contextlib
import json
import re
from pathlib import Path

import criticr_jax
from tests.mock_llm import MockServer

FLOAT32 = {"precision": "float32"}
INDEX_EXACT = FLOAT32 | {
    "model": "model",
    "corpus": "corpus.jsonl",
    "max_length": 24,
    "query_prompt": "query: ",
    "shard_rows": 50,
}
INDEX_SCANN = FLOAT32 | {
    "model": "model",
    "corpus": "large-corpus.jsonl",
    "kind": "scann",
    "storage": "float16",
}
AGENT = FLOAT32 | {
    "reasoner": "llm",
    "index": "index-exact",
    "concurrency": 1,
    "thinking_tokens": 100,
}
COLLECT = AGENT | {"questions": "questions.jsonl", "probe": True}
COLLECT_WITH_STOPPER = AGENT | {"questions": "eval-questions.jsonl", "stopper": "stopper"}
MINE_WITHOUT_INDEX = {"trajectories": "trajectories", "correct": "any"}
MINE = FLOAT32 | {"trajectories": "trajectories", "index": "index-exact"}
TRAIN = FLOAT32 | {
    "model": "model",
    "pairs": "pairs",
    "epochs": 2,
    "batch_size": 8,
    "learning_rate": 1e-3,
    "validation_fraction": 0.2,
}
FIT_STOPPER = FLOAT32 | {
    "trajectories": "trajectories",
    "index": "index-exact",
    "encoder": "model",
    "regressors": "shared",
    "rule": "shared",
    "thresholds": [0.5, 0.1],
    "window": 1,
    "regressor_batch_size": 8,
    "regressor_learning_rate": 3e-3,
}
RUN = FLOAT32 | {
    "model": "model",
    "corpus": "corpus.jsonl",
    "questions": "run-questions.jsonl",
    "eval_questions": "eval-questions.jsonl",
    "reasoner": "llm",
    "systems": ["critic-embed", "critic-r"],
    "k": 2,
    "epochs": 1,
    "batch_size": 8,
    "learning_rate": 1e-2,
    "concurrency": 1,
    "check_resources": False,
}


@contextlib.contextmanager
def serve_llm(*, multi_search=False):
    """Yields a mock LLM server. With `multi_search`, the reasoner searches three times."""
    with MockServer("llm") as server:
        server.reason = _write_turn if multi_search else None
        yield server


def search_index(index):
    """Returns the ids and scores of each evaluation question's five best hits."""
    results = criticr_jax.search(index=index, questions="eval-questions.jsonl", k=5, **FLOAT32)
    return {key: [[hit[key] for hit in hits] for hits in results] for key in ("id", "score")}


def export_pairs(pairs, out):
    """Returns the rows that a pairs directory exports, in order."""
    criticr_jax.export(pairs=pairs, layout="tevatron", out=out)
    return read_lines(out)


def read_lines(path):
    """Returns the rows of a JSON Lines file."""
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def _write_turn(prompt):
    """The reasoner knows the answer after 1, 2 or 3 searches, and its thought says so."""
    question, written = re.search("Question: (.*)", prompt)[1], prompt.partition("[assistant]")[2]
    search_count = written.count("</information>")
    knows_answer = search_count > len(question) % 3
    answer = question.split()[-1] if knows_answer else "unknown"
    if prompt.endswith("<answer>"):
        return f"{answer}</answer>"
    action = f"<search>w{search_count} {question}</search>"
    if search_count == 3:
        action = f"<answer>{answer}</answer>"
    turn = f"<think>{'w1 w1 w1' if knows_answer else 'w2'}</think>\n{action}"
    return turn.removeprefix(written.rpartition("</information>")[2].lstrip("\n"))
