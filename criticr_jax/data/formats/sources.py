"""What a user names as input: a file or folder, perhaps a part of it, or a data set by name."""

import dataclasses
from pathlib import Path
from typing import Self

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import MANIFEST
from criticr_jax.data.locations import Location
from criticr_jax.data.storage import sizes_under

HUB, TFDS = "hf", "tfds"
_SPLIT_NAMES = {"train", "dev", "test", "eval", "valid", "validation"}


@dataclasses.dataclass(frozen=True)
class Source:
    path: Location
    """Or a data set's name in its catalog."""
    part: str | None = None
    """A sheet or a split."""
    catalog: str | None = None

    @classmethod
    def of(cls, given: Location) -> Self:
        """From `PATH[:PART]`, `hf:NAME[:SPLIT]` or `tfds:NAME[:SPLIT]`."""
        if given.exists():
            return cls(given)
        catalog, _, rest = str(given).partition(":")
        if catalog in (HUB, TFDS) and rest:
            name, _, split = rest.partition(":")
            return cls(Path(name), split or None, catalog)
        name, _, part = given.name.rpartition(":")
        if name and (whole := given.with_name(name)).exists():
            return cls(whole, part)
        raise CriticrError(f"{given} does not exist. Check the path.")

    def __str__(self) -> str:
        return ":".join(str(piece) for piece in (self.catalog, self.path, self.part) if piece)

    @property
    def is_file(self) -> bool:
        return self.catalog is None and not self.path.is_dir()

    @property
    def dataset(self) -> str:
        """`nq/dev.jsonl` and `nq.jsonl.gz` both belong to `nq`."""
        if self.catalog and not self.path.is_dir():
            return str(self.path)
        path = self.path.absolute()
        stem = path.name.split(".")[0]
        is_version = not self.is_file and stem.isdigit()
        return path.parent.name if stem.lower() in _SPLIT_NAMES or is_version else stem

    def files(self) -> list[str]:
        """A folder's, without hidden ones and those that criticr wrote."""
        names = sorted(sizes_under(self.path))
        ours = tuple(n.removesuffix(MANIFEST) for n in names if n.endswith(f"/{MANIFEST}"))
        return [name for name in names if "/." not in f"/{name}" and not name.startswith(ours)]
