"""Builds an index in steps that each resume or mend: passages, vectors, then ScaNN."""

import logging
from typing import Any

import numpy as np

from criticr_jax.data.corpus import fingerprint_corpus, notes_on_left_out, read_corpus
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_file
from criticr_jax.data.folders import Folder, claim_folder, refuse_changes
from criticr_jax.data.hosts import Hosts
from criticr_jax.data.question_files import read_questions
from criticr_jax.data.seals import damaged_file
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.machine import Machine, find_machine
from criticr_jax.models.settings import ModelSettings
from criticr_jax.retrieval import filling, scann_parts
from criticr_jax.retrieval.approximate import serialize_tuning
from criticr_jax.retrieval.dense import model_reference
from criticr_jax.retrieval.passage_store import PassageStore
from criticr_jax.retrieval.scann_tuning import tune_scann
from criticr_jax.retrieval.settings import IndexConfig
from criticr_jax.retrieval.shards import VectorShards
from criticr_jax.retrieval.sizing import IndexSize, searching_machine

logger = logging.getLogger(__name__)

_TUNING_QUERIES = 4000
_FEWEST_TUNING_QUESTIONS = 1000
# Three words are harder to search for than real questions; eight proved easier than some.
_SNIPPET_WORDS = 3


def build_index(
    config: IndexConfig, hosts: Hosts, shard_type: type[VectorShards] = VectorShards
) -> dict[str, Any]:
    """Builds or resumes the index `config.out`, whose vectors `shard_type` writes."""
    machine = find_machine(hosts)
    corpus, vectors, tuning_questions = hosts.on_leader(
        lambda: [
            fingerprint_corpus(config),
            *(
                path and fingerprint_file(path)
                for path in (config.vectors, config.tuning_questions)
            ),
        ]
    )
    if config.kind == "bm25":
        return hosts.on_leader(lambda: _build_sparse(config, corpus, machine))
    # These may change until the index is finished, so that a failed ScaNN build costs no vectors.
    search = {
        "kind": config.kind,
        "recall_target": config.recall_target,
        "tuning_questions": tuning_questions,
    }
    questions = _tuning_questions(config)
    embedder = Embedder(ModelSettings.taken_from(config))
    inputs = {
        "corpus": corpus,
        "vectors": vectors,
        "encoder": embedder.fingerprint,
        "precision": config.precision,
        "storage": config.storage,
        "shard_rows": config.shard_rows,
    }
    with claim_folder(config.out, "index", inputs, hosts) as folder:
        if folder.result is not None:
            refuse_changes(config.out, folder.result["search"], search)
        result = hosts.on_leader(lambda: _prepare(config, folder, embedder, machine, shard_type))
        store, shards = PassageStore(config.out), shard_type.of_index(config.out, result)
        if config.vectors is None:
            filling.encode_missing(shards, store, embedder, hosts)
        else:
            filling.copy_missing(shards, config.vectors, hosts)
        if result["kind"] == "scann":
            spans = scann_parts.split_rows(shards.rows, result["scann_parts"])
            if missing := hosts.on_leader(lambda: scann_parts.missing_parts(config.out, spans)):
                # A part that is built again has other partitions, and so needs a new tuning.
                folder.reopen()
                scann_parts.build_parts(shards, spans, hosts.share_of(missing))
                hosts.gather()
            if folder.result is None:
                tunings = hosts.on_leader(
                    lambda: tune_scann(
                        shards, spans, _queries(questions, store, embedder), config.recall_target
                    )
                )
                result["scann"] = list(map(serialize_tuning, tunings))
        reference = model_reference(config.out, embedder)
        return folder.result or folder.finish(result | {"search": search, "model": reference})


def _prepare(
    config: IndexConfig,
    folder: Folder,
    embedder: Embedder,
    machine: Machine,
    shard_type: type[VectorShards],
) -> dict[str, Any]:
    """Copies the passages, and decides the index's shape before anything is encoded."""
    store = _copy_passages(config)
    if folder.result is not None:
        return folder.result
    size = IndexSize(len(store), embedder.dimensions, config)
    result: dict[str, Any] = {
        "rows": size.rows,
        "dimensions": size.dimensions,
        "shard_rows": config.shard_rows,
        "storage": size.storage,
    }
    shards = shard_type.of_index(config.out, result)
    try:
        kind = size.choose_kind(searching_machine(machine, on_cpu=config.search_on_cpu))
        if kind == "scann" and (obstacle := size.obstacle_to_scann(machine)):
            raise CriticrError(obstacle)
        if config.vectors is not None:
            filling.check_given(
                config.vectors, shards, store, embedder, compare=config.check_vectors
            )
    except CriticrError:
        # The remedy is other inputs, which a folder that holds work would refuse.
        if len(shards.missing()) == len(shards.spans()):
            PassageStore.remove(config.out)
        raise
    logger.info("Indexing %d passages for %s search, in %s.", size.rows, kind, size.storage)
    return {"kind": kind, **result} | ({"scann_parts": size.scann_parts} if kind == "scann" else {})


def _build_sparse(config: IndexConfig, corpus: str, machine: Machine) -> dict[str, Any]:
    from criticr_jax.data import words
    from criticr_jax.retrieval import sparse

    words.check_language(config.language)
    inputs = {"corpus": corpus, "language": config.language}
    with claim_folder(config.out, "index", inputs) as folder:
        store = _copy_passages(config)
        if damaged_file(config.out / sparse.FOLDER):
            sparse.build_bm25(config.out, store, config.language, machine.host_memory)
        return folder.finish({"kind": "bm25", "rows": len(store), "search": {"kind": "bm25"}})


def _copy_passages(config: IndexConfig) -> PassageStore:
    for note in notes_on_left_out(config):
        logger.warning("%s", note)
    PassageStore.write(config.out, read_corpus(config))
    return PassageStore(config.out)


def _tuning_questions(config: IndexConfig) -> list[str]:
    if config.tuning_questions is None:
        return []
    questions = read_questions([config.tuning_questions], config, need_answers=False)
    chosen = np.random.default_rng(0).permutation(len(questions))[:_TUNING_QUERIES]
    return [questions[number].question for number in chosen]


def _queries(questions: list[str], store: PassageStore, embedder: Embedder) -> np.ndarray:
    """Snippets stand in for missing questions. A passage's own vector is far too easy to find."""
    random, texts = np.random.default_rng(0), list(questions)
    count = max(0, (_FEWEST_TUNING_QUESTIONS if questions else _TUNING_QUERIES) - len(questions))
    for contents in store.contents(random.integers(len(store), size=count)):
        words = contents.split()
        start = random.integers(max(1, len(words) - _SNIPPET_WORDS))
        texts.append(" ".join(words[start : start + _SNIPPET_WORDS]))
    return embedder.embed(texts, "query")
