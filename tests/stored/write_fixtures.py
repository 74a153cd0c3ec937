"""Writes one stored directory of each kind with an earlier release, and that release's results.

With that release installed, from the root of this checkout:

    python3.12 tests/stored/write_fixtures.py DIRECTORY
    python3.14 tests/stored/write_fixtures.py DIRECTORY --only-scann-core

`release_0_4_0/` was written by commit eaab49c. Never rewrite it; add one for a new release.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import criticr_jax

# After the installed release is imported, so that the checkout supplies only the test helpers.
sys.path.append(str(Path(__file__).absolute().parents[2]))
from tests import processes, tiny
from tests.stored import commands


def write_inputs(scratch):
    """Writes a random embedder with a Dense head, a chat tokenizer, corpora and questions."""
    import torch

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes["max_position_embeddings"] = 64
    shutil.move(tiny.write_embedder(scratch, dense=[(8, torch.nn.Tanh())], **sizes), "model")
    tiny.write_chat_tokenizer(Path("llm"))
    # Quotes, newlines and non-ASCII letters are where a text form of a pair could change.
    endings = ["", " it's", ' "é"', "\n'東' \"\\"]
    passages = [text + endings[row % 4] for row, text in enumerate(tiny.texts(80, 12))]
    for name, texts in (("corpus", passages), ("large-corpus", tiny.texts(2000, 5))):
        rows = ({"id": f"p{row}", "contents": text} for row, text in enumerate(texts))
        tiny.write_lines(Path(f"{name}.jsonl"), rows)
    tiny.write_lines(Path("questions.jsonl"), tiny.question_rows(30))
    tiny.write_lines(Path("eval-questions.jsonl"), tiny.question_rows(8, seed=1))
    # The mock LLM answers with the last word. Model selection needs answers that the corpus has.
    questions = [" ".join(text.split()[:6]) for text in tiny.texts(80, 12)]
    tiny.write_lines(
        Path("run-questions.jsonl"),
        (
            {"id": f"q{row}", "question": text, "golden_answers": text.split()[-1:]}
            for row, text in enumerate(questions)
        ),
    )


def kill_command(command, settings, is_ready, scratch):
    """Runs a command in a process of its own, until `is_ready()`."""
    recipe = tiny.write_lines(scratch / "recipe.yaml", [settings])
    arguments = [recipe] if command == "run" else ["--recipe", recipe]
    for child in processes.kill_when(is_ready, command, *arguments):
        child.wait()


def write_directories(scratch):
    """Writes every directory but the run."""
    criticr_jax.index(**commands.INDEX_EXACT, out="index-exact")
    criticr_jax.index(**commands.INDEX_SCANN, out="index-scann")
    with commands.serve_llm(multi_search=True) as server:
        criticr_jax.collect(**commands.COLLECT, reasoner_url=server.url, out="trajectories")
        criticr_jax.fit_stopper(**commands.FIT_STOPPER, out="stopper")
        criticr_jax.collect(**commands.COLLECT_WITH_STOPPER, reasoner_url=server.url, out="stopped")
    criticr_jax.mine(**commands.MINE, out="pairs")
    criticr_jax.mine(**commands.MINE_WITHOUT_INDEX, out="pairs-without-index")
    criticr_jax.train(**commands.TRAIN, out="training")
    criticr_jax.export(checkpoint="training", out="exported")
    training = commands.TRAIN | {"checkpoint_seconds": 0, "out": "training-unfinished"}
    kill_command("train", training, Path("training-unfinished/checkpoints/3").exists, scratch)


def write_unfinished_run(scratch):
    """Kills a run in its last stage, and returns the results of resuming a copy of it."""
    with commands.serve_llm() as server:
        run = commands.RUN | {"reasoner_url": server.url, "out": "run-unfinished"}
        last_file = Path("run-unfinished/trajectories/critic-r/trajectories.jsonl")
        server.delay = 0.02

        def is_in_last_stage():
            return last_file.exists() and last_file.read_bytes().count(b"\n") >= 3

        kill_command("run", run, is_in_last_stage, scratch)
        resumed = shutil.copytree("run-unfinished", scratch / "run")
        results = criticr_jax.run(**run | {"out": resumed})
    return {key: results[key] for key in results if key != "provenance"}


def read_directories(scratch):
    """Returns what this release gives when it opens the indexes and the pairs."""
    return {
        **{name: commands.search_index(name) for name in ("index-exact", "index-scann")},
        **{
            name: commands.export_pairs(name, scratch / f"{name}.jsonl")
            for name in ("pairs", "pairs-without-index")
        },
    }


def write_scann_core_index():
    """Returns the same results for an index that the other build of ScaNN writes."""
    criticr_jax.index(**commands.INDEX_SCANN, out="index-scann-core")
    return {"index-scann-core": commands.search_index("index-scann-core")}


def clean_directories():
    """Removes absolute paths, lock files, and the stopper's report, which is never read."""
    root = str(Path.cwd())
    for manifest in Path().rglob("criticr.json"):
        manifest.write_text(manifest.read_text().replace(root, "/moved"))
    # A checkpoint records the size of each of these.
    for marker in Path().rglob("commit_success.txt"):
        marker.write_text(marker.read_text().replace(root, "/".ljust(len(root), "x")))
    report_files = [*Path("stopper").glob("*.png"), *Path("stopper").glob("*.html")]
    for path in [*report_files, *Path().rglob(".lock*")]:
        path.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only-scann-core", action="store_true")
    options = parser.parse_args()
    options.directory.mkdir(exist_ok=options.only_scann_core)
    os.chdir(options.directory)
    with tempfile.TemporaryDirectory() as scratch:
        if options.only_scann_core:
            expected = write_scann_core_index()
        else:
            write_inputs(Path(scratch))
            write_directories(Path(scratch))
            expected = read_directories(Path(scratch))
            expected["run-unfinished"] = write_unfinished_run(Path(scratch))
    for name, results in expected.items():
        tiny.write_json(Path("expected", f"{name}.json"), results)
    clean_directories()


if __name__ == "__main__":
    main()
