"""Trains each recipe on the same trajectories of the built-in agent, and tabulates its gains.

Finished work is kept in --work, so a repeated command resumes, and more seeds can be added.
"""

import argparse
import functools
import json
from pathlib import Path

import numpy as np
import quality_table
import thrifty_agent
import yaml

import criticr_jax
from criticr_jax.data.corpus import read_corpus
from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.passages import Passage
from criticr_jax.data.question_files import read_questions
from criticr_jax.data.questions import Question, fingerprint_questions, write_questions
from criticr_jax.data.retriever import Retriever
from criticr_jax.data.settings import CorpusFiles
from criticr_jax.data.storage import write_atomically
from criticr_jax.data.trajectories import Trajectory
from criticr_jax.data.trajectory_files import read_trajectories, to_line
from criticr_jax.evaluation.answers import normalize
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.settings import ModelSettings
from criticr_jax.terminal import start_logging
from criticr_jax.training.settings import MiningSettings, Variant

PAPER = Path(__file__).parents[1] / "configs/paper-recipe.yaml"


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._work = options, options.work
        self._index = self._work / "index"
        files = [*options.eval_questions, *options.left_out]
        evaluation = [question for question in read_questions(files) if question.gold_passage_ids]
        given = sorted(read_questions(options.questions), key=lambda q: fingerprint_values([q.key]))
        given = _apart_from(evaluation, given)
        validation = given[: options.validation_questions]
        self._training = _apart_from(validation, given)[: options.training_questions]
        self.trained_on = {question.dataset for question in self._training}
        self.questions = validation if options.validate else evaluation
        method = fingerprint_values([fingerprint_questions(self.questions), options.shortlist])
        self.folder = self._work / f"runs-{method}"

    def prepare(self) -> None:
        options = self._options
        criticr_jax.index(model=options.model, corpus=options.corpus, kind="exact", out=self._index)
        write_questions(questions := self._work / "train.jsonl", self._training)
        criticr_jax.collect(
            **thrifty_agent.AGENT,
            questions=questions,
            index=self._index,
            # The built-in critic does not read them.
            traces=False,
            probe=True,
            out=self._work / "trajectories",
        )

    def runs(self, recipe: str, seed: int = 0) -> list[Trajectory]:
        """The agent's, with the recipe's model and no critic."""
        # A finished model costs nothing to train again, and refuses changed settings.
        model = None if recipe == "base" else self._train(recipe, seed)
        if not (path := self.folder / f"{recipe}-{seed}.jsonl").exists():
            retriever = self._retriever(model) if model else criticr_jax.Index(self._index)
            runs = thrifty_agent.run_agent(self.questions, retriever, self._reader)
            if error := next((run.error for run in runs if run.error), None):
                raise SystemExit(f"{path.stem}: {error}")
            if self._options.audit and isinstance(retriever, thrifty_agent.Shortlist):
                print(f"{path.stem}: {self._audit(retriever, runs)}")
            with write_atomically(path) as lines:
                lines.writelines(map(to_line, runs))
        return list(read_trajectories([path]))

    def _audit(self, shortlist: thrifty_agent.Shortlist, runs: list[Trajectory]) -> str:
        every, shortlist.margins = self._options.audit, 3
        again = thrifty_agent.run_agent(self.questions[::every], shortlist, self._reader)
        return quality_table.compare_runs(runs[::every], again)

    def _train(self, recipe: str, seed: int) -> Path:
        settings = dict(self._settings(recipe))
        folder, blend = self._work / recipe, settings.pop("blend", 1.0)
        mining = {
            name: settings.pop(name) for name in settings.keys() & MiningSettings.model_fields
        }
        if recipe == "gold":
            pairs = self._gold_pairs()
        else:
            trajectories, pairs = self._work / "trajectories", folder / "pairs"
            criticr_jax.mine(trajectories=trajectories, index=self._index, **mining, out=pairs)
        training, model = folder / f"training-{seed}", folder / f"model-{seed}"
        criticr_jax.train(
            model=self._options.model, pairs=pairs, **settings, seed=seed, out=training
        )
        criticr_jax.export(checkpoint=training, blend=blend, out=model)
        return model

    def _settings(self, recipe: str) -> dict:
        paper = yaml.safe_load(PAPER.read_text())
        known = {"paper": {name: paper[name] for name in paper.keys() & Variant.model_fields}}
        known |= {"default": {}, "gold": {}}
        return (known | self._options.variants)[recipe]

    def _gold_pairs(self) -> Path:
        """The one use of gold passages in training."""
        contents = {passage.id: passage.contents for passage in self._passages}
        with write_atomically(path := self._work / "gold.jsonl") as lines:
            for question in self._training:
                if gold := [contents[passage] for passage in question.gold_passage_ids]:
                    row = {"query": question.question, "pos": gold}
                    lines.write(json.dumps(row).encode() + b"\n")
        return path

    def _retriever(self, model: Path) -> Retriever:
        if self._options.shortlist:
            shards = sorted((self._index / "vectors").glob("*.npy"))
            base = np.concatenate([np.load(shard) for shard in shards], dtype=np.float32)
            embedder = Embedder(ModelSettings(model=str(model)))
            return thrifty_agent.Shortlist(embedder, self._passages, base)
        index = model.with_name(f"{model.name}-index")
        criticr_jax.index(model=str(model), corpus=self._options.corpus, kind="exact", out=index)
        return criticr_jax.Index(index)

    @functools.cached_property
    def _passages(self) -> list[Passage]:
        return list(read_corpus(CorpusFiles(corpus=self._options.corpus)))

    @functools.cached_property
    def _reader(self) -> thrifty_agent.RememberingReader:
        return thrifty_agent.RememberingReader(self._work / "spans.jsonl")


def _apart_from(held_out: list[Question], questions: list[Question]) -> list[Question]:
    wordings = {normalize(question.question) for question in held_out}
    return [question for question in questions if normalize(question.question) not in wordings]


def main() -> None:
    options = parse_options()
    start_logging()
    study = Study(options)
    study.prepare()
    runs = {"base": [study.runs("base")]} | {recipe: [] for recipe in options.recipes}
    for seed in options.seeds:
        for recipe in options.recipes:
            runs[recipe].append(study.runs(recipe, seed))
    print(quality_table.tabulate(runs, study.trained_on, options.eval_questions))


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--corpus", type=Path, required=True)
    add("--questions", type=Path, nargs="+", required=True)
    add("--eval-questions", type=Path, nargs="+", required=True, help="With gold passage ids.")
    add("--left-out", type=Path, nargs="+", default=[], help="The same, of other data sets.")
    add("--work", type=Path, required=True)
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--recipes", nargs="*", default=["paper", "default", "gold"])
    add("--variants", type=yaml.safe_load, default={}, help="More, as {name: {setting: value}}.")
    add("--seeds", type=int, nargs="+", default=[1, 2, 3])
    add("--training-questions", type=int, help="Use only so many.")
    add("--validation-questions", type=int, default=1000, help="Kept out of training.")
    add("--validate", action="store_true", help="Score on those, to choose among recipes.")
    add("--shortlist", action="store_true", help="Encode only passages that might be hits.")
    add("--audit", type=int, help="Repeat one in so many runs with three times its margin.")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    main()
