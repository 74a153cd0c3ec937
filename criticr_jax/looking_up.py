"""Gives mining its index: in this process for `mine`, and in a stage of its own for `run`."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from criticr_jax.configs import LookUpStageConfig, MineConfig
from criticr_jax.launching import Launcher
from criticr_jax.retrieval.opening import fingerprint_of, open_retriever
from criticr_jax.stages import LOOK_UP
from criticr_jax.training.index_mining import Completed, Draft, complete_drafts
from criticr_jax.training.mining import IndexAccess, mine_trajectories


def mine_in_process(config: MineConfig) -> dict[str, Any]:
    return _mine(config, functools.partial(_complete, config))


def mine_with_stage(config: MineConfig, launcher: Launcher) -> dict[str, Any]:
    """A run's own process must hold no device, but the user's answer test may live in it alone."""

    def complete(drafts: Sequence[Draft]) -> Completed:
        with tempfile.TemporaryDirectory() as scratch:
            files = {name: Path(scratch, name) for name in ("drafts", "out")}
            files["drafts"].write_bytes(msgspec.msgpack.encode(drafts))
            launcher.here(LOOK_UP, LookUpStageConfig.taken_from(config, **files))
            return msgspec.msgpack.decode(files["out"].read_bytes(), type=Completed)

    return _mine(config, complete)


def look_up(**settings: Any) -> None:
    config = LookUpStageConfig(**settings)
    drafts = msgspec.msgpack.decode(config.drafts.read_bytes(), type=list[Draft])
    config.out.write_bytes(msgspec.msgpack.encode(_complete(config, drafts)))


def _mine(config: MineConfig, complete: Callable[[Sequence[Draft]], Completed]) -> dict[str, Any]:
    if config.index is None or not config.uses_index:
        return mine_trajectories(config)
    return mine_trajectories(config, IndexAccess(fingerprint_of(config.index), complete))


def _complete(config: MineConfig | LookUpStageConfig, drafts: Sequence[Draft]) -> Completed:
    assert config.index is not None
    with open_retriever(config.index, config) as index:
        return complete_drafts(drafts, index, config)
