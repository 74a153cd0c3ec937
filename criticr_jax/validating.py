"""A run's two stages on the validation questions, each in a process of its own."""

import functools
from typing import Any

from criticr_jax.configs import ConfirmStageConfig, SelectStageConfig
from criticr_jax.data.cluster import keep_off_pod
from criticr_jax.retrieval.opening import open_retriever
from criticr_jax.retrieval.settings import OpenIndexSettings
from criticr_jax.training.selection import confirm_choice, select_blend


def select(**settings: Any) -> dict[str, Any]:
    config = SelectStageConfig(**settings)
    keep_off_pod()
    return select_blend(config, functools.partial(open_retriever, config.index, config))


def confirm(**settings: Any) -> dict[str, Any]:
    config = ConfirmStageConfig(**settings)
    keep_off_pod()
    own_model = OpenIndexSettings.taken_from(config, model=None)
    return confirm_choice(
        config,
        functools.partial(open_retriever, config.index, config),
        functools.partial(open_retriever, config.trained_index, own_model),
    )
