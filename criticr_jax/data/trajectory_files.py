"""Reads and writes `trajectories*.jsonl`, one question a line."""

import fnmatch
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import pydantic

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fields import Row, unknown_schema
from criticr_jax.data.folders import (
    MANIFEST,
    check_format_version,
    describe_differences,
    open_folder,
)
from criticr_jax.data.jsonl import read_records
from criticr_jax.data.locations import Location
from criticr_jax.data.repeats import refusing_repeats
from criticr_jax.data.rows import Parsed
from criticr_jax.data.storage import sizes_in
from criticr_jax.data.trajectories import Trajectory

_NOT_THE_AGENTS = {"questions", "trajectories", "probe", "probe_tokens", "precision"}


def read_trajectories(
    sources: Iterable[Location], *, skip_bad_lines: bool = False
) -> Iterator[Trajectory]:
    """Streams files, and the folders that `collect` finished."""
    for source in sources:
        if (source / MANIFEST).is_file():
            open_folder(source, "trajectories")
        paths = trajectory_files(source) if source.is_dir() else [source]
        if not paths:
            raise CriticrError(f"{source} has no trajectories*.jsonl. Run `criticr collect` first.")
        read = functools.partial(_read_files, paths, skip_bad_lines)
        yield from refusing_repeats(read, "Keep one trajectory for each question")


def read_so_far(source: Location) -> Iterator[Trajectory]:
    """Also reads a folder that is still being written, whose last lines may be torn."""
    is_unfinished = (source / MANIFEST).is_file() and (
        open_folder(source, "trajectories", finished=False).result is None
    )
    if is_unfinished:
        return read_trajectories(trajectory_files(source), skip_bad_lines=True)
    return read_trajectories([source])


def of_one_protocol(saved: Iterable[Trajectory], protocol: str) -> Iterator[Trajectory]:
    for run in saved:
        if run.protocol != protocol:
            raise CriticrError(
                f"The trajectories mix the protocols {protocol} and {run.protocol} (question "
                f"{run.id}). Give those of one agent."
            )
        yield run


def how_collected(sources: Iterable[Location]) -> dict[str, Any]:
    """The agent's settings and its index, from the folders that record them alike."""
    folders = [source for source in sources if (source / MANIFEST).is_file()]
    recorded = [open_folder(folder, "trajectories").inputs for folder in folders]
    agents = [
        {name: value for name, value in inputs.items() if name not in _NOT_THE_AGENTS}
        for inputs in recorded
        if "reasoner" in inputs
    ]
    for agent in agents[1:]:
        if changes := describe_differences(agents[0], agent):
            raise CriticrError(
                f"The folders were collected in different ways: {changes}. "
                "Give trajectories of one agent and one index."
            )
    return agents[0] if agents else {}


def trajectory_files(folder: Location) -> list[Location]:
    names = fnmatch.filter(sizes_in(folder), "trajectories*.jsonl")
    return [folder / name for name in sorted(names)]


def to_line(trajectory: Trajectory) -> bytes:
    return trajectory.model_dump_json().encode() + b"\n"


def _read_files(paths: Iterable[Location], skip_bad_lines: bool) -> Iterator[Parsed[Trajectory]]:
    for path in paths:
        parse = functools.partial(_parse, path)
        yield from read_records(path, parse, skip_bad_lines=skip_bad_lines)


def _parse(path: Location, row: Row) -> Trajectory:
    if "format_version" not in row:
        raise unknown_schema(row, ", ".join(Trajectory.model_fields))
    check_format_version(row["format_version"], path)
    try:
        return Trajectory.model_validate(row)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise ValueError(f"{field}: {fault['msg']}. Mend or remove the line") from None
