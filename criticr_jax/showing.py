"""`show`: finds one trajectory, and lays it out for reading."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import rich.console
import rich.padding
import rich.text

from criticr_jax.configs import ShowConfig
from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.data.trajectories import Trajectory
from criticr_jax.data.trajectory_files import read_so_far
from criticr_jax.evaluation.trajectory_lines import full_id, lines_of


def find_trajectory(config: ShowConfig) -> Trajectory:
    def read() -> Iterator[Trajectory]:
        return read_so_far(config.trajectories)

    if config.id is None:
        found = list(itertools.islice(read(), 1))
    else:
        found = [run for run in read() if config.id in (run.id, full_id(run))]
    if len(found) > 1:
        raise CriticrError(
            f"Several data sets have the id {config.id!r}. "
            f"Name one of: {name_some(map(full_id, found))}."
        )
    if not found:
        some = name_some(run.id for run in itertools.islice(read(), 8))
        raise CriticrError(
            f"{config.trajectories} has no such trajectory. Its first ids are: {some}."
        )
    return found[0]


def lay_out(
    record: Mapping[str, Any], clean: Callable[[str], str]
) -> Iterator[rich.console.RenderableType]:
    for indent, label, style, text in lines_of(Trajectory.model_validate(record)):
        line = rich.text.Text.assemble((clean(label), style), " ", clean(" ".join(text.split())))
        yield rich.padding.Padding(line, (0, 0, 0, 2 * indent), expand=False)
