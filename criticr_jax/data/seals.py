"""Folders that another library writes, sealed with their files' sizes so that damage is named."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import read_json, write_json
from criticr_jax.data.locations import Location
from criticr_jax.data.storage import publish, sizes_under

SEAL = "sizes.json"


def seal(folder: Location, changing: Collection[str] = ()) -> None:
    sizes = {name: size for name, size in sizes_under(folder).items() if name not in changing}
    write_json(folder / SEAL, sizes)


@contextlib.contextmanager
def publish_sealed(folder: Location) -> Iterator[Path]:
    with publish(folder, last=SEAL) as staging:
        yield staging
        seal(staging)


def damaged_file(folder: Location) -> Location | None:
    try:
        expected = read_json(folder / SEAL)
    except CriticrError:
        return folder / SEAL
    found = sizes_under(folder)
    return next((folder / name for name, size in expected.items() if found.get(name) != size), None)


def require_whole(folder: Location, remedy: str) -> None:
    if path := damaged_file(folder):
        raise CriticrError(f"{path} is missing or was changed. {remedy}")
