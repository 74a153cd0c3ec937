"""Configs of the commands that span several parts of the package."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

from criticr_jax.agent.settings import (
    BUILTIN,
    NO_CRITIC,
    AgentSettings,
    Connections,
    LlmSettings,
    ModelRoles,
)
from criticr_jax.data.locations import Location
from criticr_jax.data.settings import (
    ClusterSettings,
    CorpusFiles,
    InputSettings,
    OneOrMore,
    ReadSettings,
    Settings,
)
from criticr_jax.models.settings import ComputeSettings, ModelName, ModelSettings
from criticr_jax.retrieval.opening import IndexSource
from criticr_jax.retrieval.settings import (
    MOST_HITS,
    CorpusSettings,
    IndexSettings,
    OpenIndexSettings,
)
from criticr_jax.stopping.settings import StopperSettings
from criticr_jax.training.settings import (
    CheckpointPath,
    ConfirmConfig,
    IndexMiningSettings,
    MineSettings,
    MiningSettings,
    SelectConfig,
    SelectionSettings,
    TrainingSettings,
)

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

System = Literal[
    "baseline", "equal-budget", "critic-r-zero", "critic-embed", "critic-r", "no-feedback"
]
FolderName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9._-]{0,63}$")]


class AgentConfig(OpenIndexSettings, AgentSettings):
    """An agent, with what it needs to open an index and to stop early."""

    probe: bool = False
    """After each thought, also record the answer that the reasoner would give there."""
    stopper: Location | None = None
    """A folder that fit-stopper wrote. Its rule ends questions early."""
    stop_after: PositiveInt | None = None
    """A fixed cap: after this many searches, make the reasoner answer."""

    @pydantic.model_validator(mode="after")
    def _stops_in_one_way(self) -> Self:
        if self.stopper is not None and self.stop_after is not None:
            raise ValueError("Give either --stopper or --stop-after.")
        return self


class AskConfig(AgentConfig):
    index: IndexSource | None = None
    """A folder that index wrote, or the URL of a /retrieve server."""


class ShardSettings(ReadSettings):
    out: Location
    """The folder for the trajectories."""
    shard: str = "0/1"
    """I/N takes every N-th question from the I-th, counted from 0. All N write to one folder."""

    @property
    def share(self) -> tuple[int, int]:
        index, count = map(int, self.shard.split("/"))
        return index, count

    @pydantic.field_validator("shard")
    @classmethod
    def _is_one_of_many(cls, shard: str) -> str:
        found = re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard)
        if not found or int(found[1]) >= int(found[2]):
            raise ValueError("write it like 0/4, with I below N")
        return shard


class CollectConfig(ShardSettings, InputSettings, AgentConfig):
    questions: OneOrMore[Location]
    """Files or data sets of questions with answers."""
    index: IndexSource
    """A folder that index wrote, or the URL of a /retrieve server."""
    retry_failed: bool = True
    """In a finished folder, run again the questions that met a failed call or the context limit."""


class ProbeConfig(ShardSettings, ComputeSettings, AgentSettings):
    trajectories: OneOrMore[Location]
    """Folders that collect or convert wrote, or trajectory files."""


class FitStopperConfig(ClusterSettings, OpenIndexSettings, StopperSettings):
    index: IndexSource | None = None
    """The index or URL that the agent searched. Without it, seven features are missing."""


class _ScoringSettings(Settings):
    strict_yes_no: bool = False
    """Give no partial F1 where either answer is yes, no or noanswer, as HotpotQA does."""


class EvalConfig(_ScoringSettings, InputSettings, OpenIndexSettings):
    trajectories: Location | None = None
    """Score the answers in this folder or file; or, with --index, that index on their searches."""
    index: IndexSource | None = None
    """Score this index's retrieval, on one of --questions, --beir and --trajectories."""
    questions: OneOrMore[Location] | None = None
    """Questions with gold passages, to score an index on."""
    beir: Location | None = None
    """A folder in BEIR's layout, whose corpus the index holds. FOLDER:SPLIT, if not test."""
    run_file: Location | None = None
    """Also write the index's rankings to this new file, in TREC's format."""
    baseline: IndexSource | None = None
    """Other trajectories, or another index, to give paired gains over."""
    depths: OneOrMore[PositiveInt] = [1, 5, 10]
    """The values of k for recall, MRR and nDCG."""

    @pydantic.model_validator(mode="after")
    def _has_one_subject(self) -> Self:
        scores_index = self.index is not None
        given = [name for name in ("questions", "beir", "trajectories") if getattr(self, name)]
        if len(given) != 1 or not (scores_index or self.trajectories):
            raise ValueError(
                "Give either --trajectories, or --index with one of --questions, --beir and "
                "--trajectories."
            )
        if self.run_file and self.trajectories:
            raise ValueError("A run file needs judged queries: give --questions or --beir.")
        if self.run_file and self.run_file.exists():
            raise ValueError(f"{self.run_file} exists. Delete it, or name another --run-file.")
        if isinstance(self.baseline, str) and not scores_index:
            raise ValueError("Trajectories are compared with trajectories, not with a server.")
        if max(self.depths) > MOST_HITS:
            raise ValueError(f"depths may go up to {MOST_HITS}.")
        return self


class MineConfig(OpenIndexSettings, MineSettings):
    index: IndexSource | None = None
    """The index or URL that the agent searched, for hard negatives and missed answers."""

    @pydantic.model_validator(mode="after")
    def _has_index_if_asked_to_use_it(self) -> Self:
        for name in sorted(self.model_fields_set & IndexMiningSettings.model_fields.keys()):
            if getattr(self, name) and self.index is None:
                raise ValueError(f"{name} needs the index that the agent searched: give --index.")
        return self


class LookUpStageConfig(OpenIndexSettings, IndexMiningSettings):
    index: IndexSource
    drafts: Path
    out: Path


class SelectStageConfig(SelectConfig, OpenIndexSettings):
    index: IndexSource


class ConfirmStageConfig(ConfirmConfig, OpenIndexSettings):
    index: IndexSource
    trained_index: Location


class ReportConfig(Settings):
    folder: Location
    """A folder that run or demo wrote."""
    stopper: Location | None = None
    """A stopper whose trade-off to show. Unset, the run's folder stopper/, if there is one."""


class QuestionsConfig(Connections, LlmSettings, CorpusFiles):
    reasoner: str
    """The chat model that writes them. Without a URL it is loaded into an offline vLLM engine."""
    out: Location
    """The .jsonl file to write."""
    count: int = Field(default=2000, ge=1, le=1_000_000)
    """Passages to ask about, drawn at random. Each gives at most one question."""
    seed: int = Field(default=42, ge=0)
    """Chooses the passages."""

    @pydantic.model_validator(mode="after")
    def _names_an_llm(self) -> Self:
        if self.reasoner == BUILTIN:
            raise ValueError("The built-in agent writes no text. Give --reasoner an LLM.")
        return self

    @property
    def writer(self) -> AgentSettings:
        budgets = dict.fromkeys(("reasoner_tokens", "trace_tokens", "critic_tokens"), 256)
        alone = {"critic": NO_CRITIC, "critic_url": None}
        return AgentSettings.taken_from(self, **budgets, **alone, protocol="react")


class DoctorConfig(Connections, ModelRoles, ModelSettings):
    reasoner: str = ""
    """An LLM to check, with its critic."""
    model: ModelName = ""
    """An embedder to check. Its weights are not downloaded."""
    index: IndexSource | None = None
    """An index's folder, or a /retrieve server, to check."""


class ShowConfig(Settings):
    trajectories: Location
    """A folder that collect wrote or is writing, or one of its files."""
    id: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The question's id, or DATASET/ID. Unset, the first is shown."""


class OtherRetriever(ModelSettings):
    """A retriever that a run compares with its own: an index that exists, or one to build."""

    index: IndexSource | None = None
    """A folder that index wrote, or the URL of a /retrieve server."""
    model: ModelName = ""
    """An embedder to index the corpus with."""
    kind: Literal["auto", "exact", "scann", "bm25"] | None = None
    """Unset, that of the run's own indexes."""
    language: str = "english"
    """BM25's stemmer and stop words."""
    query_template: str | None = None
    """What it is sent, from {query} and {question}."""

    @pydantic.model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.index is not None) + bool(self.model) + (self.kind == "bm25") != 1:
            raise ValueError("Give it one of index, model, or kind: bm25.")
        return self

    @property
    def index_settings(self) -> dict[str, Any]:
        """The run's own pooling and prompts belong to its own model, so all are replaced."""
        inherited = {*ComputeSettings.model_fields, "kind"} - self.model_fields_set
        return self.model_dump(exclude={"index", "query_template", *inherited})


class RecipeSettings(
    _ScoringSettings,
    SelectionSettings,
    TrainingSettings,
    MiningSettings,
    AgentSettings,
    IndexSettings,
    InputSettings,
    CorpusSettings,
):
    """What `run` and `plan` share."""

    model: ModelName = DEFAULT_MODEL
    """The embedder to start from: a Hugging Face name, or a folder."""
    kind: Literal["auto", "exact", "scann"] = "auto"
    """auto is exact search when the vectors are few or fit on the accelerators, else ScaNN."""
    questions: OneOrMore[Location] | None = None
    """Files or data sets of questions with answers, to train on. Required, if any arm trains."""
    eval_questions: OneOrMore[Location] | None = None
    """Questions to compare the systems on. Unset, a fifth of the questions is held out."""
    rounds: int = Field(default=1, ge=1, le=10)
    """Times to collect and train. Each round goes on from the last one's model."""
    variants: dict[FolderName, dict[str, Any]] = {}
    """Other ways to mine and train, by name, each with the settings that differ. All use the same
    trajectories, and the validation questions choose among them."""
    systems: OneOrMore[System] = ["equal-budget", "critic-r-zero", "critic-embed", "critic-r"]
    """The standard arms to compare with the baseline."""
    arms: dict[FolderName, dict[str, Any]] = {}
    """Further arms by name, each with a retriever and the agent's settings that differ."""
    retrievers: dict[FolderName, dict[str, Any]] = {}
    """Retrievers for those arms by name, each with an index, a model, or kind: bm25."""
    driver_python: Path | None = None
    """The interpreter that collects, if vLLM has an environment of its own."""
    driver_devices: str | None = Field(default=None, coerce_numbers_to_str=True)
    """CUDA_VISIBLE_DEVICES for collecting."""
    train_devices: str | None = Field(default=None, coerce_numbers_to_str=True)
    """CUDA_VISIBLE_DEVICES for indexing and training."""
    check_resources: bool = True
    """Refuse to start a run that by its plan does not fit in memory or on disk."""

    @pydantic.model_validator(mode="after")
    def _has_critic(self) -> Self:
        if self.critic == NO_CRITIC:
            raise ValueError("run mines pairs from a critic's verdicts. Remove --critic none.")
        return self


class RunConfig(RecipeSettings):
    out: CheckpointPath
    """The folder for every stage, the model and the report."""


class PlanConfig(RecipeSettings):
    out: CheckpointPath | None = None
    """The folder that the run would write, whose disk is checked for room."""
    assume_passages: PositiveInt | None = None
    """Plan for this many passages, like those of the corpus."""
    assume_pairs: PositiveInt | None = None
    """Plan for this many mined pairs. Unset, one for each training question."""
    assume_platform: Literal["cpu", "gpu", "tpu"] | None = None
    """Plan for another kind of device than this machine's."""
    assume_hosts: PositiveInt | None = None
    """Plan for this many hosts."""
    assume_devices_per_host: PositiveInt | None = None
    """Plan for this many devices on each host."""
    assume_device_gib: PositiveFloat | None = None
    """Plan for this much memory on each device. JAX takes 75% of a GPU's by default."""
    assume_host_gib: PositiveFloat | None = None
    """Plan for this much memory on each host."""


class DemoConfig(Settings):
    out: CheckpointPath = Path("criticr-demo")
    """The folder for the sample, every stage, the model and the report."""
    seed: int = Field(default=0, ge=0)
    """Chooses the synthetic sample."""
