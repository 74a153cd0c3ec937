"""Turns the best checkpoint into a sentence-transformers folder, and checks its vectors."""

import logging
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import Folder, claim_folder, omit_defaults, open_folder
from criticr_jax.data.storage import publish
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.hub import has_own_code
from criticr_jax.models.saving import WHOLE_MODEL, save_embedder
from criticr_jax.models.settings import ComputeSettings, ModelSettings
from criticr_jax.training.blending import load_blend
from criticr_jax.training.checkpoints import Checkpoints
from criticr_jax.training.settings import ExportConfig

logger = logging.getLogger(__name__)

_POOLED = {
    "mean": "states.mean(0)",
    "cls": "states[0]",
    "lasttoken": "states[-1]",
    "max": "states.amax(0)",
    "mean_sqrt_len_tokens": "states.sum(0) / len(states) ** 0.5",
    "weightedmean": "weights @ states / weights.sum()",
}
"""Each pooling in PyTorch, for the model card."""
_LEAST_COSINE = 0.99999
_CHECKED_TEXTS = ("", "Who wrote it?", "Ünïcode, 東京 and 1,024.", "A title\n" + "long text " * 600)


def export_checkpoint(config: ExportConfig) -> dict[str, Any]:
    assert config.checkpoint is not None
    run = open_folder(config.checkpoint, "training", finished=False)
    with Checkpoints(config.checkpoint, read_only=True) as checkpoints:
        step = checkpoints.best_step
    if step is None:
        raise CriticrError(f"{run.path} has no checkpoint yet. Repeat the train command.")
    if run.result is None:
        logger.warning("%s is unfinished; exporting step %d, its best so far.", run.path, step)
    # Stored manifests lack a blend, which means 1.
    inputs = {"training": run.inputs, "step": step}
    inputs |= omit_defaults({"blend": config.blend}, {"blend": 1.0})
    with claim_folder(config.out, "model", inputs) as folder:
        if folder.result is not None:
            return folder.result
        embedder = load_blend(
            config.checkpoint, step, config.blend, ComputeSettings(precision="float32")
        )
        with publish(config.out, last=WHOLE_MODEL) as staging:
            save_embedder(embedder, staging)
            reloaded = Embedder(ModelSettings(model=str(staging), precision="float32"))
            cosine = _check_vectors(embedder, reloaded)
            card = model_card(embedder, run, step, config.blend)
            (staging / "README.md").write_text(card, "utf-8")
        result = {"step": step, "dimensions": embedder.dimensions, "least_cosine": cosine}
        return folder.finish(result)


def _check_vectors(trained: Embedder, reloaded: Embedder) -> float:
    cosines = [
        np.sum(trained.embed(_CHECKED_TEXTS, kind) * reloaded.embed(_CHECKED_TEXTS, kind), axis=1)
        for kind in ("query", "passage")
    ]
    least = float(np.min(cosines))
    if least < _LEAST_COSINE:
        raise CriticrError(
            f"The exported model's vectors differ from the checkpoint's (cosine {least:.6f}), "
            "so it was not kept. Check the disk and export again."
        )
    return least


def model_card(embedder: Embedder, run: Folder, step: int, blend: float) -> str:
    template = Path(__file__).with_name("model_card.md.jinja").read_text("utf-8")
    result = run.result or {}
    return jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        hub_name=result.get("hub_name"),
        has_own_code=has_own_code(embedder.description.transformer),
        description=embedder.description,
        pooled=_POOLED[embedder.description.pooling],
        heads=[module.folder.name for module in embedder.description.dense],
        dimensions=embedder.dimensions,
        settings={name: value for name, value in run.inputs.items() if name != "encoder"},
        result=result,
        step=step,
        blend=blend,
        versions=run.versions,
    )
