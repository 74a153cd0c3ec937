"""Settings of fit-stopper. Importing this starts no JAX."""

from typing import Any, Literal, Self

import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

from criticr_jax.data.locations import Location
from criticr_jax.data.settings import OneOrMore, ReadSettings, Settings
from criticr_jax.models.settings import ComputeSettings, ModelName
from criticr_jax.training.settings import (
    CheckpointPath,
    MemorySettings,
    RegressionLoss,
    RegressionSettings,
)

RuleName = Literal[
    "paper",
    "shared",
    "signals",
    "gain-paper",
    "gain-record",
    "gain-shared",
    "gain-probes",
    "gain-all",
    "cap",
]

_PAPERS_TRAINING = {
    "epochs": 3,
    "batch_size": 256,
    "learning_rate": 2e-5,
    "weight_decay": 0,
    "warmup_fraction": 0,
    "max_gradient_norm": 1e9,
    "decays": False,
}
_SHARED_TRAINING = {"epochs": 2, "batch_size": 64, "learning_rate": 5e-5}


class PredictorSettings(ComputeSettings):
    """What decides the features of each iteration."""

    encoder: ModelName = "sentence-transformers/all-MiniLM-L6-v2"
    """The BERT that the regressors start from, and that compares thoughts and queries."""
    regressor_epochs: PositiveInt | None = None
    """Unset, 3 for the paper's six regressors and 2 for the shared one."""
    regressor_batch_size: PositiveInt | None = None
    """Unset, 256 for the six and 64 for the shared one."""
    regressor_learning_rate: PositiveFloat | None = None
    """Unset, a constant 2e-5 for the six and a peak of 5e-5 for the shared one."""
    regressor_loss: RegressionLoss = "squared"
    """The regressors' loss."""
    final_answers: bool = False
    """For trajectories with no probes: only report how well the final F1 can be predicted."""
    seed: int = Field(default=42, ge=0, lt=2**31)
    """Decides how the questions are split, and the predictors' first weights."""


class RuleSettings(Settings):
    """What decides the rule, once the features are known."""

    regressors: OneOrMore[Literal["six", "shared", "none"]] = ["six", "shared"]
    """Which cross-encoders to train. They take nearly all of the time."""
    rule: Literal["auto"] | RuleName = "auto"
    """auto takes the rule that saves the most cost on the validation questions."""
    keep_quality: float = Field(default=0.98, gt=0, le=1)
    """The share of the agent's F1 that stopping must keep."""
    confidence: float = Field(default=0.9, ge=0.5, le=0.999)
    """The chance that it does, on questions like these."""
    thresholds: list[float] | None = Field(default=None, min_length=2, max_length=2)
    """The four-state rule's quality and utility thresholds, set by hand, with no guarantee."""
    window: int = Field(default=3, ge=1, le=5)
    """How many of the latest iterations a prediction sees."""
    reasoner_billions: PositiveFloat = 7.0
    """The LLM's parameters. They set what a predictor's token costs beside one of its own."""
    critic_billions: PositiveFloat | None = None
    """The critic's parameters. Unset, the reasoner's."""
    prompt_token_cost: float = Field(default=1.0, ge=0, le=1)
    """What an LLM's prompt token costs beside a new one. With a prefix cache, try 0.1."""
    retrieval_cost: float = Field(default=8.0, ge=0)
    """What a retrieval costs, in the reasoner's tokens."""

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.thresholds and self.rule not in ("paper", "shared", "signals"):
            raise ValueError(
                "thresholds need a four-state rule: give --rule paper, shared or signals."
            )
        if "none" in self.regressors and len(set(self.regressors)) > 1:
            raise ValueError("Give --regressors none alone, or six, shared or both.")
        return self


class StopperSettings(MemorySettings, ReadSettings, PredictorSettings, RuleSettings):
    trajectories: OneOrMore[Location]
    """Folders that collect --probe or probe wrote, or trajectory files."""
    eval_trajectories: OneOrMore[Location] | None = None
    """Probed trajectories to report on. Unset, 15% of the questions are held out."""
    out: CheckpointPath
    """The folder for the stopper and its report."""
    reuse: Location | None = None
    """An earlier stopper of the same trajectories, whose regressors and features are copied."""
    checkpoint_seconds: float = Field(default=60, ge=0)
    """Time between a regressor's checkpoints."""

    def training(self, *, shared: bool) -> RegressionSettings:
        chosen: dict[str, Any] = dict(_SHARED_TRAINING if shared else _PAPERS_TRAINING)
        for name in ("epochs", "batch_size", "learning_rate", "loss"):
            chosen[name] = getattr(self, f"regressor_{name}") or chosen[name]
        return RegressionSettings.taken_from(self, **chosen)
