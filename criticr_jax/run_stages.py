"""The stages that every part of a run uses. Each has its own folder, and resumes by itself."""

import logging
from typing import Any

from criticr_jax.arms import BASE, Arm, Experiment
from criticr_jax.configs import CollectConfig
from criticr_jax.data.locations import Location
from criticr_jax.launching import Launcher
from criticr_jax.retrieval.settings import IndexConfig

logger = logging.getLogger(__name__)

TRAIN_QUESTIONS, EVAL_QUESTIONS = "questions/train.jsonl", "questions/eval.jsonl"
VALIDATION_QUESTIONS = "questions/validation.jsonl"
OUR_OWN_FILES: dict[str, Any] = {"columns": {}, "encoding": None}


class Stages:
    def __init__(self, launcher: Launcher, experiment: Experiment) -> None:
        self.launcher, self.experiment, self._config = launcher, experiment, launcher.config
        self.kinds: dict[str, str] = {}
        """The kind of each stage's folder, by its path in the run's."""

    def index(self, path: str, retriever: str, **model: Any) -> None:
        logger.info("Building %s.", path)
        arms = [arm for arm in self.experiment.collections if arm.retriever == retriever]
        on_cpu = any(arm.agent.retrieves_on_cpu for arm in arms)
        out = self.folder(path, "index")
        self.launcher.compute("index", IndexConfig, **model, search_on_cpu=on_cpu, out=out)

    def index_of(self, retriever: str) -> dict[str, Any]:
        """The settings that open it."""
        config, other = self._config, self.experiment.others.get(retriever)
        return {
            "index": (other and other.index) or config.out / f"index-{retriever}",
            "model": config.model if retriever == BASE and not other else None,
        }

    def collect(self, path: str, questions: str, arm: Arm, settings: dict[str, Any]) -> None:
        logger.info("Collecting %s.", path)
        config, hosts = self._config, self.launcher.hosts
        if arm.agent.retrieves_on_cpu:
            # The run's other stages have the GPU, and are the ones that --kernels is for.
            settings = settings | {"kernels": "xla"}
        stage = CollectConfig.taken_from(
            config,
            **dict(arm.agent) | settings,
            **OUR_OWN_FILES,
            questions=config.out / questions,
            shard=f"{hosts.index}/{hosts.count}",
            out=self.folder(path, "trajectories"),
        )
        self.launcher.drive("collect", stage)

    def folder(self, path: str, kind: str) -> Location:
        self.kinds[path] = kind
        return self._config.out / path
