"""Short digests that say what made a stored folder."""

import hashlib
import json
from collections.abc import Iterable

from criticr_jax.data.locations import Location, require_file
from criticr_jax.data.storage import open_file

_DIGITS = 16


def fingerprint_file(path: Location) -> str:
    require_file(path)
    with open_file(path) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:_DIGITS]  # type: ignore[call-overload]


def fingerprint_values(values: Iterable[object]) -> str:
    """Digests JSON values in order, one at a time."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value).encode() + b"\n")
    return digest.hexdigest()[:_DIGITS]
