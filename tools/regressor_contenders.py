"""Both sides of the stopper's benchmark: training one cross-encoder regressor, with no dropout."""

import time
from pathlib import Path

import contenders
import numpy as np
import peer_training
from contenders import Job

_LEARNING_RATE, _CHECKED = 2e-5, 32


def our_regressor(job: Job) -> dict:
    """Times `train_regressor`."""
    from criticr_jax.data.hosts import ALONE
    from criticr_jax.models.pair_models import CrossEncoder
    from criticr_jax.models.regressor import Regressor
    from criticr_jax.models.settings import ComputeSettings
    from criticr_jax.training.regression import train_regressor
    from criticr_jax.training.settings import RegressionSettings

    started, (pairs, labels) = time.time(), _examples(job)
    compute_settings = ComputeSettings(**contenders.get_kernel_options(job.kernels))
    regressor = Regressor(folder := _untrained(job), compute_settings)
    settings = RegressionSettings(epochs=1, batch_size=job.batch_size, learning_rate=_LEARNING_RATE)
    result = train_regressor(
        regressor.model, regressor.tokenize(pairs), labels[:, None], settings, job.out, ALONE
    )
    measured = contenders.our_timing(job, result, started)
    checked = CrossEncoder(str(folder), ComputeSettings(precision="float32")).score(_sample(pairs))
    _save_scores(job, np.array([relevance.score for relevance in checked]))
    return measured


def peer_regressor(job: Job, bfloat16: bool = False, unpadded: bool = False) -> dict:
    """Times sentence-transformers' cross-encoder trainer."""
    import datasets
    import unpadding
    from sentence_transformers import cross_encoder

    started, (pairs, labels) = time.perf_counter(), _examples(job)
    no_dropout = {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0}
    model = cross_encoder.CrossEncoder(str(_untrained(job)), config_kwargs=no_dropout)
    if unpadded:
        model = unpadding.split_classifier(model)
    # Scores differ too little between texts to be compared in bfloat16, which flash attention
    # needs. So the unpadded model's are from before it is switched to flash attention.
    _save_scores(job, model.predict(_sample(pairs)))
    unpadded = unpadded and unpadding.enable_unpadding(model)
    questions, texts = map(list, zip(*pairs, strict=True))
    trainer = cross_encoder.CrossEncoderTrainer(
        model=model,
        # Its loss tokenizes the texts, so data loader workers would have nothing to do.
        args=cross_encoder.CrossEncoderTrainingArguments(
            **peer_training.get_trainer_options(job, bfloat16, tuned=unpadded)
        ),
        train_dataset=datasets.Dataset.from_dict({"q": questions, "t": texts, "label": labels}),
        loss=cross_encoder.losses.MSELoss(model),
    )
    return peer_training.time_trainer(trainer, job, started) | {"unpadded": unpadded}


def _examples(job: Job) -> tuple[list[tuple[str, str]], np.ndarray]:
    pairs = [(row["query"], row["pos"][0]) for row in contenders.read_lines(job.pairs)]
    return pairs, np.random.default_rng(0).random(len(pairs), np.float32)


def _sample(pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(question, text[:200]) for question, text in pairs[:_CHECKED]]


def _untrained(job: Job) -> Path:
    from criticr_jax.models.regressor import find_base, write_untrained

    write_untrained(find_base(job.model), job.out / "untrained", [], {"quality": 0.0}, seed=0)
    return job.out / "untrained"


def _save_scores(job: Job, scores: np.ndarray) -> None:
    """As unit vectors, which is what the sides are compared by."""
    rows = np.reshape(scores - scores.mean(), (2, -1))
    np.save(job.out / "vectors.npy", rows / np.linalg.norm(rows, axis=1, keepdims=True))
