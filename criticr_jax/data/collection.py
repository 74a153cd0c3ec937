"""A folder of trajectories that one process fills, or several that each take a shard."""

import dataclasses
import fnmatch
import functools
import itertools
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from criticr_jax.data.folders import ABANDONED, read_json, write_json
from criticr_jax.data.locations import Location
from criticr_jax.data.storage import remove, sizes_in, write_atomically
from criticr_jax.data.trajectories import Trajectory
from criticr_jax.data.trajectory_files import read_trajectories, to_line, trajectory_files
from criticr_jax.data.unpacking import MAX_LINE_BYTES

_SHARD_IN_NAME = re.compile(r"-(\d+)-of-(\d+)\.")


@dataclasses.dataclass(frozen=True)
class Collection:
    folder: Location
    shard: int = 0
    shards: int = 1

    @property
    def suffix(self) -> str:
        return f"-{self.shard}-of-{self.shards}" if self.shards > 1 else ""

    @property
    def log(self) -> Location:
        return self.folder / f"trajectories{self.suffix}.jsonl"

    def resume(
        self, keeps: Callable[[Trajectory], bool], *, skip_bad_lines: bool
    ) -> Iterator[Trajectory]:
        """Yields the earlier trajectories that stay, and moves the others to the abandoned.

        It also reads those of a run with another number of shards, so none is collected twice.
        """
        for name in sizes_in(self.folder):
            if name.startswith("summary-") and not self._is_another_shards(name):
                remove(self.folder / name)
        for path in trajectory_files(self.folder):
            if self._is_another_shards(path.name):
                continue
            _drop_torn_line(path)
            read = functools.partial(read_trajectories, [path], skip_bad_lines=skip_bad_lines)
            version, drops = _version(path), False
            for trajectory in read():
                if keeps(trajectory):
                    yield trajectory
                else:
                    drops = True
            if drops:
                self.abandon(itertools.filterfalse(keeps, read()), path, version)
            if drops or skip_bad_lines:
                with write_atomically(path, shared=self.shards > 1) as stream:
                    stream.writelines(map(to_line, filter(keeps, read())))

    def abandon(self, trajectories: Iterable[Trajectory], source: Location, version: str) -> None:
        """Keeps tries that will be made again, for what they cost and why they failed."""
        with tempfile.TemporaryFile() as lines:
            lines.writelines(map(to_line, trajectories))
            if lines.tell():
                name = ABANDONED.replace(
                    "*", f"{source.stem.removeprefix('trajectories')}.{version}"
                )
                lines.seek(0)
                with write_atomically(self.folder / name, shared=True) as stream:
                    shutil.copyfileobj(lines, stream)

    def abandoned(self) -> Iterator[Trajectory]:
        names = fnmatch.filter(sizes_in(self.folder), ABANDONED)
        return read_trajectories(self.folder / name for name in names)

    def abandon_log(self) -> None:
        """All that this shard wrote, in one file or in segments."""
        for path in trajectory_files(self.folder):
            if path.name.startswith(f"{self.log.stem}."):
                _drop_torn_line(path)
                self.abandon(read_trajectories([path]), path, _version(path))
                remove(path)

    def report(self, summary: Mapping[str, Any]) -> list[Any] | None:
        """Records that this shard is done. The last to finish gets every shard's summary."""
        if self.shards == 1:
            return [summary]
        write_json(self.folder / f"summary{self.suffix}.json", summary)
        names = [f"summary-{shard}-of-{self.shards}.json" for shard in range(self.shards)]
        if not sizes_in(self.folder).keys() >= set(names):
            return None
        return [read_json(self.folder / name) for name in names]

    def _is_another_shards(self, name: str) -> bool:
        found = _SHARD_IN_NAME.search(name)
        return found is not None and int(found[2]) == self.shards and int(found[1]) != self.shard


def _version(path: Location) -> str:
    """Names the lines abandoned from a file, so that moving them twice counts nothing twice."""
    return f"{path.stat().st_mtime:.6f}"


def _drop_torn_line(path: Location) -> None:
    """A killed writer can leave half a line on a disk. An object is written whole."""
    if isinstance(path, Path):
        with path.open("r+b") as stream:
            start = stream.seek(max(0, path.stat().st_size - MAX_LINE_BYTES - 1))
            whole = stream.read().rfind(b"\n") + 1
            if (whole or not start) and start + whole < stream.tell():
                stream.truncate(start + whole)
