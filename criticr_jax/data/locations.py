"""A location is a local path or a gs:// URL. Both are used as paths are."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import pydantic

from criticr_jax.data.errors import CriticrError

_CLOUD_LIBRARIES = ("gcsfs", "google.auth")


def to_location(value: Any) -> "Location":
    if isinstance(value, os.PathLike) or (isinstance(value, str) and "://" not in value):
        # pathlib drops a slash, and would write to a local folder named "gs:".
        if Path(value).parts[:1] == ("gs:",):
            raise ValueError("give a gs:// location as a string, and not as a pathlib.Path")
        return Path(value)
    if not str(value).startswith("gs://"):
        raise ValueError("give a local path or a gs:// URL")
    if importlib.util.find_spec("gcsfs") is None:
        raise CriticrError(f"{value} needs gcsfs. Install criticr_jax with its gcs extra.")
    # Its experimental client speaks gRPC as well, and is not the one that we test.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    import fsspec.config
    import upath

    # Other hosts write to the same folders. Set here, it also reaches Orbax's client.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return upath.UPath(str(value).rstrip("/"))


if TYPE_CHECKING:
    import upath

    type Location = Path | upath.UPath
else:
    Location = Annotated[
        Path, pydantic.PlainValidator(to_location), pydantic.PlainSerializer(str, when_used="json")
    ]


def require_file(path: Location) -> None:
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise CriticrError(f"{path} {cause}. Check the path.")


@contextlib.contextmanager
def explaining_cloud_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # By name, since these libraries are optional.
        if not type(error).__module__.startswith(_CLOUD_LIBRARIES):
            raise
        raise CriticrError(
            f"Cloud Storage refused a request ({error}). Check the bucket's name and your "
            "credentials, then repeat the command."
        ) from error
