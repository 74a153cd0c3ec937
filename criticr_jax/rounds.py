"""Trains a run's retriever: each round collects, mines, trains, chooses, exports and indexes."""

import functools
import logging
from typing import Any, NamedTuple

from criticr_jax.arms import BASE, Arm
from criticr_jax.configs import ConfirmStageConfig, MineConfig, RunConfig, SelectStageConfig
from criticr_jax.data.folders import MANIFEST, holds_work, read_json
from criticr_jax.data.locations import Location
from criticr_jax.data.storage import remove
from criticr_jax.looking_up import mine_with_stage
from criticr_jax.run_stages import OUR_OWN_FILES, TRAIN_QUESTIONS, VALIDATION_QUESTIONS, Stages
from criticr_jax.stages import CONFIRM, SELECT
from criticr_jax.training.settings import MAIN, ExportConfig, TrainConfig

logger = logging.getLogger(__name__)


class Round(NamedTuple):
    """How the paths of its stages begin."""

    prefix: str
    chosen: str
    """Of the pairs and the training that were exported."""


class Rounds:
    def __init__(self, stages: Stages, *, selects: bool) -> None:
        self._stages, self._experiment = stages, stages.experiment
        self._launcher, self._config = stages.launcher, stages.launcher.config
        self._validation = self._config.out / VALIDATION_QUESTIONS if selects else None
        self.done: dict[str, list[Round]] = {}
        """For each trained retriever."""

    def train(self, name: str, collected_by: Arm) -> None:
        config, own = self._config, "" if name == "trained" else f"{name}/"
        index, start = self._stages.index_of(BASE), dict[str, Any]()
        final = f"{own}model", f"index-{name}"
        for number in range(1, config.rounds + 1):
            prefix = own + f"round-{number}/" * (config.rounds > 1)
            choice = self._train(prefix, collected_by, index, start)
            chosen, blend = _within_round(prefix, choice["variant"]), choice["blend"]
            self.done.setdefault(name, []).append(Round(prefix, chosen))
            paths = final if number == config.rounds else (f"{prefix}model", f"{prefix}index")
            if blend and not self._was_overturned(prefix):
                start = self._export_and_index(name, chosen, blend, *paths)
            if choice["candidates"] and blend and not self._confirm(prefix, index, paths[1]):
                self._discard(*paths)
                blend = 0
            if not blend:
                # Another round with the same retriever would repeat this one.
                self._export_and_index(name, chosen, 0, *final)
                return
            # It is trained on the reasoner's own queries.
            index = {"index": config.out / paths[1], "model": None, "query_template": "{query}"}

    def _export_and_index(
        self, name: str, chosen: str, blend: float, model: str, index: str
    ) -> dict[str, Any]:
        """Gives the settings that load the model."""
        checkpoint, out = (
            self._config.out / f"{chosen}training",
            self._stages.folder(model, "model"),
        )
        self._launcher.on_one_cpu(
            "export", ExportConfig(checkpoint=checkpoint, blend=blend, out=out)
        )
        logger.info("The model is in %s.", out)
        # The export holds the chosen head, and the prompt that it was trained with.
        settings = {"model": str(out), "head_width": None, "query_prompt": None}
        self._stages.index(index, name, **settings)
        return settings

    def _confirm(self, prefix: str, index: dict[str, Any], trained_index: str) -> bool:
        stage = ConfirmStageConfig.taken_from(
            self._config,
            **self._validating(prefix, index, "confirmation"),
            selection=self._config.out / f"{prefix}selection",
            trained_index=self._config.out / trained_index,
        )
        return self._launcher.on_one_host(CONFIRM, stage)["holds"]

    def _was_overturned(self, prefix: str) -> bool:
        result = self._manifest(f"{prefix}confirmation").get("result")
        return bool(result) and not result["holds"]

    def _discard(self, model: str, index: str) -> None:
        """Unless they hold the weights that replace them already. The checkpoints stay."""
        is_trained = self._manifest(model).get("inputs", {}).get("blend") != 0
        for path in (index, model):
            self._stages.kinds.pop(path, None)
            if is_trained:
                self._launcher.hosts.on_leader(functools.partial(remove, self._config.out / path))

    def _manifest(self, folder: str) -> Any:
        path = self._config.out / folder / MANIFEST
        return self._launcher.hosts.on_leader(lambda: read_json(path) if path.is_file() else {})

    def _train(
        self, prefix: str, collected_by: Arm, index: dict[str, Any], start: dict[str, Any]
    ) -> dict[str, Any]:
        """Gives the variant and the blend to export."""
        config, launcher = self._config, self._launcher
        trajectories = config.out / (path := f"{prefix}trajectories/train")
        # Once pairs are mined, their trajectories must stay as they are.
        is_mined = holds_work(config.out / f"{prefix}pairs")
        self._stages.collect(
            path, TRAIN_QUESTIONS, collected_by, index | {"retry_failed": not is_mined}
        )
        checkpoints = {}
        for variant, settings in self._experiment.variants.items():
            at, changes = _within_round(prefix, variant), dict(settings)
            pairs = self._mine(at, trajectories, index, config.model_copy(update=changes))
            checkpoints[variant] = out = self._stages.folder(f"{at}training", "training")
            training = {k: v for k, v in changes.items() if k in TrainConfig.model_fields}
            launcher.compute("train", TrainConfig, **start, **training, pairs=pairs, out=out)
        if self._validation is None:
            return {"variant": MAIN, "blend": 1.0, "candidates": []}
        stage = self._validating(prefix, index, "selection") | {"checkpoints": checkpoints}
        return launcher.on_one_host(SELECT, SelectStageConfig.taken_from(config, **stage))

    def _validating(self, prefix: str, index: dict[str, Any], kind: str) -> dict[str, Any]:
        return {
            "index": index["index"],
            "model": index["model"],
            "trajectories": self._config.out / f"{prefix}trajectories/train",
            "questions": self._validation,
            "out": self._stages.folder(prefix + kind, kind),
        }

    def _mine(
        self, prefix: str, trajectories: Location, index: dict[str, Any], settings: RunConfig
    ) -> Location:
        mining = MineConfig.taken_from(
            settings,
            **OUR_OWN_FILES,
            index=index["index"],
            model=index["model"],
            trajectories=trajectories,
            eval_questions=self._validation,
            out=self._stages.folder(f"{prefix}pairs", "pairs"),
        )
        mined = self._launcher.hosts.on_leader(lambda: mine_with_stage(mining, self._launcher))
        logger.info("Mined %(pairs)d pairs, %(pairs_with_negatives)d with negatives.", mined)
        return mining.out


def _within_round(prefix: str, variant: str) -> str:
    return prefix if variant == MAIN else f"{prefix}variants/{variant}/"
