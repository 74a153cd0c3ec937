"""`fit-stopper`: from probed trajectories to a stopper's folder and its report."""

import logging
import shutil
from collections.abc import Mapping
from typing import Any

import jax
import pydantic_core

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_file, fingerprint_values
from criticr_jax.data.folders import claim_folder, describe_differences, open_folder
from criticr_jax.data.hosts import Hosts
from criticr_jax.data.storage import local_copy, publish
from criticr_jax.data.trajectory_files import how_collected
from criticr_jax.evaluation.page import REPORT
from criticr_jax.models.regressor import find_base
from criticr_jax.models.settings import ComputeSettings
from criticr_jax.models.tensor_files import weight_files
from criticr_jax.stopping.candidates import CANDIDATES
from criticr_jax.stopping.concluding import conclude
from criticr_jax.stopping.extraction import OpenRetriever, extract_supervised, extract_unsupervised
from criticr_jax.stopping.features import LISTS, PROBES, RECORD, SIMILARITY
from criticr_jax.stopping.reading import read_data
from criticr_jax.stopping.relations import RELATIONS, SHARED
from criticr_jax.stopping.report import write_report
from criticr_jax.stopping.serialization import serialize_predictor_settings, serialize_rule_settings
from criticr_jax.stopping.settings import StopperSettings
from criticr_jax.stopping.store import FEATURES_FOLDER, MODELS_FOLDER, TERMS, Store
from criticr_jax.stopping.study import Sample, Study

logger = logging.getLogger(__name__)


def fit_stopper(
    settings: StopperSettings,
    hosts: Hosts,
    index: Mapping[str, Any] | None = None,
    open_index: OpenRetriever | None = None,
) -> dict[str, Any]:
    """`index` is the fingerprint of the retriever that `open_index` gives."""
    regressors = _regressors_to_train(settings)
    collected = how_collected([*settings.trajectories, *(settings.eval_trajectories or ())])
    index = pydantic_core.to_jsonable_python(index)
    if index and (changes := describe_differences(collected.get("index", index), index)):
        raise CriticrError(
            f"The trajectories were collected with another index: {changes}. Give that one."
        )
    data = read_data(settings, collected)
    base = find_base(settings.encoder)
    predictors = serialize_predictor_settings(settings) | {
        "encoder": fingerprint_values(map(fingerprint_file, weight_files(base))),
        "trajectories": fingerprint_values(
            zip((run.fingerprint for run in data.runs.each), data.parts, strict=True)
        ),
        "index": index,
    }
    rule = serialize_rule_settings(settings)
    if settings.reuse:
        _check_reusable(settings, predictors)
    inputs = {"agent": collected, "predictors": predictors, **rule}
    with claim_folder(settings.out, "stopper", inputs, hosts) as folder:
        if folder.result:
            return folder.result
        store, runs = Store(settings.out, ComputeSettings.taken_from(settings)), data.runs
        plain = [
            *[LISTS] * bool(index),
            SIMILARITY,
            RECORD,
            *[PROBES] * (not settings.final_answers),
        ]

        def begin() -> None:
            _copy_reused(settings)
            for name in plain:
                extract_unsupervised(name, runs, store, settings, open_index)

        def end() -> dict[str, Any]:
            extracted = {name: store.read_features(name) for name in (*plain, *regressors)}
            study = Study(Sample.join(runs, extracted, data.prices), data.parts, settings.seed)
            result = conclude(study, store, settings) | data.summary
            write_report(settings.out, result, inputs)
            logger.info("The report is %s.", settings.out / REPORT)
            return result

        # A pod's devices start only when every host asks for them.
        jax.devices()
        hosts.on_leader(begin)
        for name in regressors:
            extract_supervised(name, runs, data.parts == "regressors", store, settings, hosts)
        return folder.finish(hosts.on_leader(end))


def _regressors_to_train(settings: StopperSettings) -> list[str]:
    names = [
        name
        for name, relation in RELATIONS.items()
        if ("shared" if name in SHARED else "six") in settings.regressors
        and ("quality" in relation.outputs.values() or not settings.final_answers)
    ]
    needed = [] if settings.rule == "auto" else CANDIDATES[settings.rule].sources
    if lacking := [name for name in needed if name in RELATIONS.keys() - set(names)]:
        kind = "shared" if lacking[0] in SHARED else "six"
        raise CriticrError(f"The rule {settings.rule} needs --regressors {kind}, and probes.")
    return names


def _check_reusable(settings: StopperSettings, predictors: Mapping[str, Any]) -> None:
    assert settings.reuse is not None
    earlier = open_folder(settings.reuse, "stopper", finished=False).inputs["predictors"]
    if changes := describe_differences(earlier, predictors):
        raise CriticrError(
            f"{settings.reuse} was fitted with other inputs: {changes}. Leave --reuse out."
        )


def _copy_reused(settings: StopperSettings) -> None:
    if settings.reuse is None:
        return
    with local_copy(settings.reuse) as earlier, publish(settings.out) as staging:
        for name in (MODELS_FOLDER, FEATURES_FOLDER):
            if (earlier / name).is_dir():
                shutil.copytree(
                    earlier / name, staging / name, ignore=shutil.ignore_patterns("*.partial")
                )
        if (earlier / TERMS).is_file():
            shutil.copyfile(earlier / TERMS, staging / TERMS)
