"""The sizes that a recipe's needs follow from: of its data, its model and its machine."""

import dataclasses
from typing import Any

import numpy as np

from criticr_jax.arms import Arm, Experiment, design_experiment
from criticr_jax.configs import PlanConfig
from criticr_jax.data.corpus_sample import sample_corpus
from criticr_jax.data.hosts import Hosts
from criticr_jax.models.description import Description, describe
from criticr_jax.models.hub import fetch_tokenizer, find_model
from criticr_jax.models.machine import GIB, Machine, find_machine
from criticr_jax.models.runtime import choose_compute
from criticr_jax.models.settings import ModelSettings
from criticr_jax.models.tokens import Tokenizer
from criticr_jax.splitting import split_questions

_SAMPLED_QUESTIONS = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    config: PlanConfig
    experiment: Experiment
    machine: Machine
    model: Description
    bfloat16: bool
    passages: int
    passage_bytes: float
    passage_tokens: float
    query_tokens: float
    longest: int
    training_questions: int
    eval_questions: int
    pairs: int

    @property
    def collections(self) -> list[tuple[Arm, int]]:
        """Each run of the agent, with its number of questions."""
        training = [(arm, self.training_questions) for arm in self.experiment.trained.values()]
        training *= self.config.rounds
        return training + [(arm, self.eval_questions) for arm in self.experiment.arms.values()]


def measure_workload(config: PlanConfig, hosts: Hosts) -> Workload:
    """Reads the start of the corpus, and downloads no weights."""
    machine = _assume(find_machine(hosts), config)
    experiment = design_experiment(config)
    split = split_questions(config, trains=bool(experiment.trained))
    training, evaluation = split.training, split.evaluation
    corpus = sample_corpus(config)
    folder = find_model(config.model, weights=False)
    model = describe(folder, ModelSettings.taken_from(config))
    config.check_widths(model.dimensions)
    fetch_tokenizer(config.model, folder, model.transformer)
    tokenizer = Tokenizer(model.transformer, model.max_length)

    def lengths(texts: list[str], prompt: str) -> np.ndarray:
        return tokenizer.texts(texts, [prompt] * len(texts)).lengths

    passages = lengths(corpus.contents, model.passage_prompt)
    sampled = (training or evaluation)[:_SAMPLED_QUESTIONS]
    queries = lengths([question.question for question in sampled], model.query_prompt)
    elsewhere = config.assume_platform in ("gpu", "tpu") and config.precision == "auto"
    return Workload(
        config=config,
        experiment=experiment,
        machine=machine,
        model=model,
        bfloat16=elsewhere or choose_compute(config.precision).bfloat16,
        passages=config.assume_passages or corpus.rows,
        passage_bytes=corpus.bytes_per_row,
        passage_tokens=float(passages.mean()),
        query_tokens=float(queries.mean()),
        longest=int(max(passages.max(), queries.max())),
        training_questions=len(training),
        eval_questions=len(evaluation),
        pairs=config.assume_pairs or len(training),
    )


def _assume(found: Machine, config: PlanConfig) -> Machine:
    assumed: dict[str, Any] = {
        "platform": config.assume_platform,
        "hosts": config.assume_hosts,
        "devices_per_host": config.assume_devices_per_host,
        "device_memory": int((config.assume_device_gib or 0) * GIB),
        "host_memory": int((config.assume_host_gib or 0) * GIB),
    }
    return dataclasses.replace(found, **{name: value for name, value in assumed.items() if value})
