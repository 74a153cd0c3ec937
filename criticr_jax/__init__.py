"""Train a search agent's retriever from the agent's own searches."""

import importlib
from typing import Any

from criticr_jax.commands import (
    collect,
    convert,
    demo,
    doctor,
    encode,
    eval,
    export,
    fit_stopper,
    index,
    mine,
    plan,
    probe,
    questions,
    report,
    run,
    search,
    serve,
    show,
    train,
)
from criticr_jax.data.errors import CriticrError
from criticr_jax.recipes import read_recipe

# Slow to import, and most commands need neither.
_ON_FIRST_USE = {"Agent": "criticr_jax.asking", "Index": "criticr_jax.retrieval.index"}

__all__ = [
    "Agent",
    "CriticrError",
    "Index",
    "collect",
    "convert",
    "demo",
    "doctor",
    "encode",
    "eval",
    "export",
    "fit_stopper",
    "index",
    "mine",
    "plan",
    "probe",
    "questions",
    "read_recipe",
    "report",
    "run",
    "search",
    "serve",
    "show",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
