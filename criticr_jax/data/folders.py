"""Output folders: one writer at a time, and a manifest of what made them."""

import contextlib
import dataclasses
import fnmatch
import importlib.metadata
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pydantic_core

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.hosts import ALONE, Hosts
from criticr_jax.data.locations import Location
from criticr_jax.data.locks import LOCK, hold
from criticr_jax.data.storage import PARTIAL, sizes_in, write_atomically

FORMAT_VERSION = 1
MANIFEST = "criticr.json"
ABANDONED = "abandoned*.jsonl"
"""Failed tries. They are kept for what they cost, and tie no folder to its inputs."""
_RECORDED_PACKAGES = ("criticr_jax", "jax", "flax", "tokenizers", "scann", "scann-core", "vllm")


class OtherInputsError(CriticrError):
    """The folder holds work that was made with other inputs."""


@dataclasses.dataclass
class Folder:
    path: Location
    kind: str
    inputs: dict[str, Any]
    """Whatever decides the contents. Other inputs may not resume into this folder."""
    versions: dict[str, str]
    result: dict[str, Any] | None = None
    """None until the work is finished."""
    hosts: Hosts = ALONE
    require_held: Callable[[], None] = lambda: None
    """Raises if another process has taken the folder from this one."""

    def finish(self, result: Mapping[str, Any]) -> dict[str, Any]:
        """Waits for every host's work, and keeps the leader's result."""
        self.result = self.hosts.gather(result)[0]
        self._save()
        return dict(self.result)

    def reopen(self) -> None:
        self.result = None
        self._save()

    def _save(self) -> None:
        path = self.path / MANIFEST
        manifest = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "inputs": self.inputs,
            "versions": self.versions,
            "result": self.result,
        }

        def write() -> None:
            self.require_held()
            # An object store takes about one write a second to one name, and shards are many.
            with contextlib.suppress(CriticrError):
                if read_json(path) == manifest:
                    return
            write_json(path, manifest)

        self.hosts.on_leader(write)


@contextlib.contextmanager
def claim_folder(
    path: Location,
    kind: str,
    inputs: Mapping[str, Any],
    hosts: Hosts = ALONE,
    *,
    share: tuple[int, int] = (0, 1),
) -> Iterator[Folder]:
    """Locks a folder for writing: a new one, or one begun with the same inputs.

    The shards of one job, each with its `share` of (i, n), may hold it at once.
    """
    inputs, require_held = pydantic_core.to_jsonable_python(inputs), Folder.require_held

    def begin() -> None:
        nonlocal require_held
        if path.is_file() or (holds_work(path) and not (path / MANIFEST).exists()):
            raise CriticrError(
                f"{path} already holds other files. Choose a new or empty --out folder."
            )
        job = fingerprint_values([inputs, share[1]])
        require_held = stack.enter_context(hold(path, job, share[0]))
        if not holds_work(path):
            Folder(path, kind, dict(inputs), installed_versions())._save()

    with contextlib.ExitStack() as stack:
        hosts.on_leader(begin)
        if not (path / MANIFEST).is_file():
            raise CriticrError(
                f"Process {hosts.index} cannot see {path}. "
                "Give an --out on storage that all hosts share, such as gs:// or NFS."
            )
        folder = open_folder(path, kind, finished=False)
        refuse_changes(path, folder.inputs, inputs)
        # Nobody may change the manifest before all have read it.
        hosts.gather()
        yield dataclasses.replace(folder, hosts=hosts, require_held=require_held)


def refuse_changes(path: Location, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if changes := describe_differences(before, now):
        raise OtherInputsError(
            f"{path} was made with other inputs: {changes}. "
            "Repeat the first command to resume it, or choose another --out folder."
        )


def open_folder(path: Location, kind: str, *, finished: bool = True) -> Folder:
    if not (path / MANIFEST).is_file():
        cause = f"has no {MANIFEST}" if path.exists() else "does not exist"
        raise CriticrError(f"{path} {cause}. Give the {kind} folder that criticr wrote.")
    fields = read_json(path / MANIFEST)
    check_format_version(fields.get("format_version"), path)
    folder = Folder(
        path, fields["kind"], fields["inputs"], fields["versions"], fields.get("result")
    )
    if folder.kind != kind:
        raise CriticrError(f"{path} is a folder of kind {folder.kind}. Give one of kind {kind}.")
    if finished and folder.result is None:
        raise CriticrError(f"{path} is unfinished. Repeat the command that began it.")
    return folder


def check_format_version(version: object, source: object) -> None:
    if version != FORMAT_VERSION:
        raise CriticrError(
            f"{source} has format version {version!r}; this release reads {FORMAT_VERSION}. "
            "Upgrade criticr_jax."
        )


def omit_defaults(record: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `record` without the keys that have their value in `defaults`.

    A key that joins a stored format is omitted so, and earlier manifests then still match.
    """
    return {k: v for k, v in record.items() if k not in defaults or v != defaults[k]}


def describe_differences(before: Mapping[str, Any], now: Mapping[str, Any], at: str = "") -> str:
    changes = []
    for key in before | now:  # type: ignore[operator]
        old, new = before.get(key), now.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            changes.append(describe_differences(old, new, f"{at}{key}."))
        elif old != new:
            changes.append(f"{at}{key} was {old!r:.80} and is now {new!r:.80}")
    return "; ".join(filter(None, changes))


def write_json(path: Location, value: object) -> None:
    with write_atomically(path, shared=True) as stream:
        stream.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


def read_json(path: Location) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CriticrError(f"{path} cannot be read ({error}). Restore the file.") from None


def installed_versions() -> dict[str, str]:
    versions = {}
    for package in _RECORDED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def holds_work(path: Location) -> bool:
    names = (name for name in sizes_in(path) if not fnmatch.fnmatch(name, ABANDONED))
    return any(not name.startswith((MANIFEST, LOCK)) and name != PARTIAL for name in names)
