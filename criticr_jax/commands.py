"""The public functions. Each takes its config's fields as keywords, and is also a command.

Each imports its work only when called, so that importing the package starts no JAX.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from criticr_jax.configs import (
    CollectConfig,
    DemoConfig,
    DoctorConfig,
    EvalConfig,
    FitStopperConfig,
    MineConfig,
    PlanConfig,
    ProbeConfig,
    QuestionsConfig,
    ReportConfig,
    RunConfig,
    ShowConfig,
)
from criticr_jax.data.locations import explaining_cloud_errors
from criticr_jax.data.settings import ClusterSettings, Settings
from criticr_jax.importing.settings import ConvertConfig
from criticr_jax.retrieval.opening import fingerprint_of, open_retriever
from criticr_jax.retrieval.settings import EncodeConfig, IndexConfig, SearchConfig, ServeConfig
from criticr_jax.training.settings import ExportConfig, TrainConfig

Summary = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Command:
    config: Any
    function: Callable[..., Any]


COMMANDS: dict[str, Command] = {}


def _command[**Fields, Config: Settings, Result](
    config: Callable[Fields, Config],
) -> Callable[[Callable[[Config], Result]], Callable[Fields, Result]]:
    def register(body: Callable[[Config], Result]) -> Callable[Fields, Result]:
        def function(*args: Fields.args, **settings: Fields.kwargs) -> Result:
            with explaining_cloud_errors():
                return body(config(*args, **settings))

        function.__name__ = function.__qualname__ = body.__name__
        function.__doc__ = body.__doc__
        COMMANDS[body.__name__.replace("_", "-")] = Command(config, function)
        return function

    return register


def _together(work: Callable[[Any, Any], Summary], config: ClusterSettings) -> Summary:
    """Runs on every process of a pod."""
    from criticr_jax.data.cluster import join_hosts

    with join_hosts(config) as hosts:
        return work(config, hosts)


def _once(work: Callable[[Any], Summary], config: Settings) -> Summary:
    """In a program whose processes have joined, as `train` joins them, one does it for all."""
    from criticr_jax.data.cluster import join_hosts

    with join_hosts(None) as hosts:
        return hosts.on_leader(lambda: work(config))


@_command(DemoConfig)
def demo(config: DemoConfig) -> Summary:
    """Run the whole loop on a synthetic sample, with no GPU, server or key."""
    from criticr_jax.pipeline import run_demo

    return run_demo(config)


@_command(RunConfig)
def run(config: RunConfig) -> Summary:
    """Index, collect, mine, train, export, index again, and compare the systems."""
    from criticr_jax.pipeline import run_pipeline

    return _together(run_pipeline, config)


@_command(PlanConfig)
def plan(config: PlanConfig) -> Summary:
    """Estimate a run's memory, disk and LLM calls, and start nothing."""
    from criticr_jax.planning.plans import make_plan

    return _together(make_plan, config)


@_command(IndexConfig)
def index(config: IndexConfig) -> Summary:
    """Encode a corpus and build an index of it."""
    from criticr_jax.retrieval.indexing import build_index

    return _together(build_index, config)


@_command(SearchConfig)
def search(config: SearchConfig) -> list[list[dict[str, Any]]]:
    """Search an index, giving a list of id, score and contents for each query."""
    from criticr_jax.data.question_files import read_questions

    queries = [config.query or ""]
    if config.questions is not None:
        read = read_questions([config.questions], config, need_answers=False)
        queries = [question.question for question in read]
    with open_retriever(config.index, config) as retriever:
        found = retriever.search(queries, config.k)
    return [
        [{"id": hit.id, "score": hit.score, "contents": hit.contents} for hit in hits]
        for hits in found
    ]


@_command(ServeConfig)
def serve(config: ServeConfig) -> Summary:
    """Serve an index over HTTP, in Search-R1's /retrieve protocol."""
    from criticr_jax.retrieval.serving import serve_index

    return serve_index(config)


@_command(EncodeConfig)
def encode(config: EncodeConfig) -> Summary:
    """Write a corpus's vectors to a .npy file."""
    from criticr_jax.retrieval.encoding import encode_corpus

    return _together(encode_corpus, config)


@_command(CollectConfig)
def collect(config: CollectConfig) -> Summary:
    """Run the search agent on questions, and record its trajectories."""
    from criticr_jax.collecting import collect_trajectories

    return collect_trajectories(config)


@_command(ProbeConfig)
def probe(config: ProbeConfig) -> Summary:
    """Record the answer that the reasoner would give after each thought of saved trajectories."""
    from criticr_jax.probing import probe_trajectories

    return probe_trajectories(config)


@_command(ShowConfig)
def show(config: ShowConfig) -> Summary:
    """Show one trajectory."""
    from criticr_jax.showing import find_trajectory

    return find_trajectory(config).model_dump(mode="json")


@_command(ConvertConfig)
def convert(config: ConvertConfig) -> Summary:
    """Import the Critic-R authors' files, or raw transcripts of search agents."""
    from criticr_jax.importing.converting import convert_files

    return convert_files(config)


@_command(QuestionsConfig)
def questions(config: QuestionsConfig) -> Summary:
    """Have an LLM write synthetic questions and answers about a corpus."""
    from criticr_jax.questioning import make_questions

    return make_questions(config)


@_command(MineConfig)
def mine(config: MineConfig) -> Summary:
    """Turn trajectories into training pairs."""
    from criticr_jax.looking_up import mine_in_process

    return _once(mine_in_process, config)


@_command(TrainConfig)
def train(config: TrainConfig) -> Summary:
    """Fine-tune an embedder on pairs."""
    from criticr_jax.training.embedder_training import train_embedder

    return _together(train_embedder, config)


@_command(ExportConfig)
def export(config: ExportConfig) -> Summary:
    """Write the best checkpoint as a sentence-transformers folder, or mined pairs as JSON Lines."""
    if (pairs := config.pairs) is not None:
        from criticr_jax.training.pair_export import export_pairs

        return _once(lambda _: export_pairs(pairs, config.layout, config.out), config)
    from criticr_jax.training.exporting import export_checkpoint

    return _once(export_checkpoint, config)


@_command(FitStopperConfig)
def fit_stopper(config: FitStopperConfig) -> Summary:
    """Learn from probed trajectories when to stop the agent early."""
    from criticr_jax.stopping import fitting

    index: dict[str, Any] = {}
    if (source := config.index) is not None:
        index = {
            "index": fingerprint_of(source),
            "open_index": lambda: open_retriever(source, config),
        }
    return _together(functools.partial(fitting.fit_stopper, **index), config)


@_command(EvalConfig)
def eval(config: EvalConfig) -> Summary:
    """Score trajectories or an index, alone or against a baseline."""
    from criticr_jax.evaluating import evaluate

    return evaluate(config)


@_command(ReportConfig)
def report(config: ReportConfig) -> Summary:
    """Write report.html again from a run's results.json."""
    from criticr_jax.data.folders import open_folder
    from criticr_jax.reporting.report import write_report

    open_folder(config.folder, "run")
    return {"report": str(write_report(config.folder, config.stopper))}


@_command(DoctorConfig)
def doctor(config: DoctorConfig) -> Summary:
    """Check the devices, versions, fast paths and servers, and say how to mend each problem."""
    from criticr_jax.diagnosis import diagnose

    return diagnose(config)
