"""`run` and `demo`: checks what can be known at the start, runs the stages, and reports."""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from criticr_jax.agent.assembly import describe_agent
from criticr_jax.agent.settings import BUILTIN, Endpoint
from criticr_jax.arms import Experiment, design_experiment
from criticr_jax.comparing import RESULTS, compare_arms
from criticr_jax.configs import DemoConfig, PlanConfig, RunConfig
from criticr_jax.data import folders, synthetic
from criticr_jax.data.corpus import fingerprint_corpus, notes_on_left_out
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.formats.sources import Source
from criticr_jax.data.hosts import ALONE, Hosts
from criticr_jax.data.locations import require_file
from criticr_jax.data.questions import fingerprint_questions, write_questions
from criticr_jax.data.storage import publish, remove
from criticr_jax.launching import Launcher
from criticr_jax.reporting.report import write_report
from criticr_jax.retrieval.opening import fingerprint_of
from criticr_jax.rounds import Rounds
from criticr_jax.run_stages import EVAL_QUESTIONS, TRAIN_QUESTIONS, VALIDATION_QUESTIONS, Stages
from criticr_jax.splitting import split_questions
from criticr_jax.stages import CHECK_AGENT
from criticr_jax.training.mining import choose_answer_test

logger = logging.getLogger(__name__)

_REDO_HINT = (
    "To keep a run's earlier stages, delete that stage's folder and the later ones instead."
)
_DEMO_NOTE = "The sample is synthetic: this shows the machinery, not the gain on real data."


def run_demo(config: DemoConfig) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        sample = synthetic.write_sample(Path(scratch), config.seed)
        # A few hundred pairs need more steps, at a higher rate, than the defaults give.
        quick: dict[str, Any] = {"epochs": 1, "batch_size": 16, "learning_rate": 2e-4}
        quick["systems"] = ["critic-embed"]
        # Selection would add two stages, and withhold a fifth of the few training questions.
        quick["select"] = False
        # No question of the sample takes more.
        quick["builtin_searches"] = "two"
        # The built-in critic does not read them.
        quick["traces"] = False
        run = RunConfig(**sample, **quick, reasoner=BUILTIN, check_resources=False, out=config.out)
        results = run_pipeline(run, ALONE, notes=[_DEMO_NOTE])
        with publish(config.out / "sample") as staging:
            shutil.copytree(scratch, staging, dirs_exist_ok=True)
    return results


def run_pipeline(config: RunConfig, hosts: Hosts, notes: Sequence[str] = ()) -> dict[str, Any]:
    # Everything that can be known to be wrong is checked before the first long stage.
    experiment = design_experiment(config)
    split = split_questions(config, trains=bool(experiment.trained))
    for variant in experiment.variants.values():
        choose_answer_test(variant)
    for path in config.corpus:
        Source.of(path)
    if config.driver_python:
        require_file(config.driver_python)
    out, launcher = config.out, Launcher(config, hosts)
    if not hosts.on_leader((out / RESULTS).exists):
        _check_start(launcher, experiment)
    inputs = {
        "corpus": hosts.on_leader(lambda: fingerprint_corpus(config)),
        "questions": fingerprint_questions(split.training),
        "eval_questions": fingerprint_questions(split.evaluation),
        **folders.omit_defaults({"rounds": config.rounds}, {"rounds": 1}),
    }
    notes = [*notes, *notes_on_left_out(config)]
    if removed := split.removed:
        notes = [*notes, f"{removed} training questions were dropped, being evaluation questions."]
    if config.critic == BUILTIN != config.reasoner:
        notes = [*notes, "The critic is the built-in cross-encoder, not an LLM."]

    stages = Stages(launcher, experiment)
    rounds = Rounds(stages, selects=bool(split.validation))

    def report() -> dict[str, Any]:
        results = compare_arms(config, experiment, stages.kinds, rounds.done, inputs, notes)
        folders.write_json(out / RESULTS, results)
        logger.info("The report is %s.", write_report(out))
        return results

    # Each stage refuses its own changed settings, so those of later stages may still change.
    with folders.claim_folder(out, "run", inputs, hosts) as folder:
        hosts.on_leader(lambda: write_questions(out / TRAIN_QUESTIONS, split.training))
        hosts.on_leader(lambda: write_questions(out / VALIDATION_QUESTIONS, split.validation))
        hosts.on_leader(lambda: write_questions(out / EVAL_QUESTIONS, split.evaluation))
        try:
            _run_stages(stages, rounds)
        except folders.OtherInputsError as error:
            raise CriticrError(f"{error} {_REDO_HINT}") from None
        except CriticrError:
            # The remedy may be a mended corpus, which a folder that holds work would refuse.
            if hosts.is_leader and not any(folders.holds_work(out / s) for s in stages.kinds):
                for name in (*stages.kinds, "questions"):
                    remove(out / name)
            raise
        results = hosts.on_leader(report)
        folder.finish({"systems": list(experiment.arms)})
    return results


def _run_stages(stages: Stages, rounds: Rounds) -> None:
    experiment = stages.experiment
    # Others' indexes come first, so that a mistake in one costs no LLM calls.
    for name in experiment.retrievers:
        other = experiment.others.get(name)
        if name not in experiment.trained and not (other and other.index):
            stages.index(f"index-{name}", name, **other.index_settings if other else {})
    for name, collected_by in experiment.trained.items():
        rounds.train(name, collected_by)
    for name, arm in experiment.arms.items():
        stages.collect(f"trajectories/{name}", EVAL_QUESTIONS, arm, stages.index_of(arm.retriever))


def _check_start(launcher: Launcher, experiment: Experiment) -> None:
    config = launcher.config
    checked: list[Endpoint] = []
    for other in experiment.others.values():
        if other.index is not None:
            fingerprint_of(other.index)
    for arm in sorted(experiment.collections, key=lambda arm: -len(arm.agent.endpoints)):
        describe_agent(arm.agent)
        if any(endpoint not in checked for endpoint in arm.agent.endpoints.values()):
            launcher.drive(CHECK_AGENT, arm.agent)
            checked += arm.agent.endpoints.values()
    if config.check_resources:
        # The user's answer test may live in this process alone, and a plan does not need it.
        unchanged: dict[str, Any] = {name: {} for name in config.variants}
        plans = launcher.compute("plan", PlanConfig, correct="em", variants=unchanged)
        if problems := next(filter(None, (plan["problems"] for plan in plans)), None):
            raise CriticrError(
                f"{' '.join(problems)} These are the estimates of `criticr plan`; "
                "--no-check-resources starts in spite of them."
            )
