"""Settings of mining, training and export. Importing this starts no JAX."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field, PositiveInt

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import Location
from criticr_jax.data.settings import ClusterSettings, InputSettings, OneOrMore, Settings
from criticr_jax.models.settings import ComputeSettings, ModelSettings

AnswerTest = Callable[[str, Sequence[str], str], bool]
"""Takes the answer, the gold answers and the question."""


MAIN = "main"
"""Among a run's variants, its own settings."""

_STEPS_OF_A_SHORT_RUN, _MOST_EPOCHS_CHOSEN = 100, 5

RegressionLoss = Literal["squared", "huber"]
PairLayout = Literal["flagembedding", "tevatron", "sentence-transformers"]


def _has_no_wildcard(path: Location) -> Location:
    # Orbax globs for its own files; under such a path it saves checkpoints that cannot be read.
    if set("[*?") & set(where := str(path.resolve())):
        raise ValueError(f"checkpoints cannot live under {where}. Use a path without [, * or ?")
    return path


CheckpointPath = Annotated[Location, pydantic.AfterValidator(_has_no_wildcard)]


class IndexMiningSettings(Settings):
    index_negatives: int = Field(default=1, ge=0, le=100)
    """With an index, its top hits bring each pair up to this many hard negatives."""
    answer_depth: int = Field(default=50, ge=0, le=1000)
    """With an index, how deep to look for an answer that a run missed. 0 does not look."""

    @property
    def uses_index(self) -> bool:
        return bool(self.index_negatives or self.answer_depth)


class MiningSettings(IndexMiningSettings):
    correct: str | AnswerTest | None = None
    """Whose accepted searches are mined: any run's, or those with an answer that is right by em,
    f1, contains or your own module:function. Unset: any with index negatives, and em without."""
    f1_threshold: float = Field(default=0.8, gt=0, le=1)
    """The least F1 of a right answer, when correct is f1."""
    max_negatives: int = Field(default=3, ge=0)
    """Rejected passages kept for each pair, in attempt order."""
    default_instruction: bool = False
    """Pair each query with the first attempt's instruction, not the accepted attempt's."""
    rewritten_queries: bool = False
    """Where the accepted attempt's query was the critic's rewrite, train on that too."""

    @pydantic.field_validator("correct")
    @classmethod
    def _is_known_test(cls, test: str | AnswerTest | None) -> str | AnswerTest | None:
        known = "any", "em", "f1", "contains"
        if isinstance(test, str) and test not in known and ":" not in test:
            raise ValueError(f"{test!r} is not known")
        return test


class MineSettings(MiningSettings, InputSettings):
    trajectories: OneOrMore[Location]
    """Folders that collect wrote, or trajectory files."""
    eval_questions: OneOrMore[Location] | None = None
    """Questions that you will evaluate on. Their trajectories are left out, and counted."""
    out: Location
    """The folder for the pairs."""


class MemorySettings(Settings):
    """None of these changes the loss. Unset, they are chosen from the devices' memory."""

    tokens_per_chunk: int | None = Field(default=None, ge=64)
    """About how many tokens a device encodes at once; more than that costs a second forward
    pass. Unset, as many as fit."""
    sharding: Literal["auto", "data", "full"] = "auto"
    """data copies the weights and optimiser state to each device, and full splits them. auto
    splits them when they would crowd a device."""
    remat: bool | None = None
    """Recompute each layer in the backward pass instead of storing it. Unset: when needed."""


class LoopSettings(MemorySettings):
    batch_size: PositiveInt = 32
    """Queries in a step, over all devices. Each query meets every positive in its batch."""
    learning_rate: float = Field(default=5e-5, gt=0)
    """AdamW's peak rate."""
    weight_decay: float = Field(default=0.01, ge=0)
    """Applied to matrices, and not to biases or norm scales."""
    warmup_fraction: float = Field(default=0.1, ge=0, lt=1)
    """The rate rises over this share of the steps, then falls to 0."""
    max_gradient_norm: float = Field(default=1.0, gt=0)
    """Gradients are clipped to this global norm."""
    seed: int = Field(default=42, ge=0, lt=2**31)
    """Decides the validation split, the order of pairs and dropout."""
    checkpoint_seconds: float = Field(default=60, ge=0)
    """Time between checkpoints. Every epoch also ends with one."""

    @property
    def final_rate(self) -> float:
        return 0.0


class RegressionSettings(LoopSettings):
    epochs: PositiveInt
    decays: bool = True
    """Whether the rate falls after its peak."""
    loss: RegressionLoss = "squared"

    @property
    def final_rate(self) -> float:
        return 0.0 if self.decays else self.learning_rate


class TrainingSettings(LoopSettings):
    epochs: PositiveInt | None = None
    """Passes over the pairs. Unset, as many as make about 100 steps, from 1 to 5."""
    temperature: float = Field(default=0.05, gt=0)
    """Cosine similarities are divided by this."""
    oversample: PositiveInt = 1
    """Times an epoch that a pair with hard negatives is seen, when other pairs have none."""
    hard_negative_scale: float = Field(default=1.0, gt=0)
    """A factor on the logits of hard negatives."""
    matryoshka: list[PositiveInt] = []
    """Vector widths to average the loss over, so that shortened vectors also work."""
    validation_fraction: float = Field(default=0.05, ge=0, le=0.5)
    """The share of pairs, up to 2,000, held out by question to choose the best epoch."""

    def epochs_for(self, pairs: int) -> int:
        wanted = round(_STEPS_OF_A_SHORT_RUN * self.batch_size / max(1, pairs))
        return self.epochs or min(max(1, wanted), _MOST_EPOCHS_CHOSEN)

    def check_widths(self, dimensions: int) -> None:
        if max(self.matryoshka, default=0) > dimensions:
            raise CriticrError(
                f"matryoshka lists {max(self.matryoshka)}, but the model gives {dimensions} "
                "dimensions. List widths up to that."
            )


class Variant(TrainingSettings, MiningSettings):
    """One way to go from trajectories to a trained model."""


class TrainConfig(TrainingSettings, ClusterSettings, InputSettings, ModelSettings):
    pairs: Location
    """A folder that mine wrote, or a file for FlagEmbedding, Tevatron or sentence-transformers."""
    out: CheckpointPath
    """The folder for checkpoints and TensorBoard curves."""


class ExportConfig(Settings):
    checkpoint: Location | None = None
    """A folder that train wrote, to export as a model."""
    pairs: Location | None = None
    """Or a folder that mine wrote, to export for another trainer."""
    layout: PairLayout = "flagembedding"
    """The trainer that is to read the pairs."""
    out: Location
    """The folder for the sentence-transformers model, or the .jsonl file for the pairs."""
    blend: float = Field(default=1.0, ge=0, le=1)
    """How far to go from the base weights to the trained ones. Less forgets less."""

    @pydantic.model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.checkpoint is None) == (self.pairs is None):
            raise ValueError("Give either --checkpoint or --pairs.")
        return self


class SelectionSettings(Settings):
    select: bool = True
    """Hold out some training questions, and keep the base model if training does not beat it."""
    blends: OneOrMore[Annotated[float, Field(gt=0, le=1)]] = [0.5, 1.0]
    """The candidates besides the base model: how far each goes towards the trained weights."""


class ValidationConfig(ComputeSettings):
    trajectories: Location
    questions: Location
    k: PositiveInt
    out: Location

    @property
    def depths(self) -> list[int]:
        return [self.k, 3 * self.k]


class SelectConfig(SelectionSettings, ValidationConfig):
    checkpoints: dict[str, Location]


class ConfirmConfig(ValidationConfig):
    selection: Location
