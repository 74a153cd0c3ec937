"""Opens a retriever from a folder or a URL. Importing this starts no JAX."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import pydantic

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import Location, to_location
from criticr_jax.data.urls import is_url, plain_url
from criticr_jax.retrieval.protocol import KEY_VARIABLE

if TYPE_CHECKING:
    from criticr_jax.retrieval.index import Index
    from criticr_jax.retrieval.remote import RemoteIndex
    from criticr_jax.retrieval.settings import OpenIndexSettings

_SECONDS_TO_IDENTIFY = 120


def check_url(url: str) -> str:
    return plain_url(url, example="http://127.0.0.1:8000/retrieve", key_variable=KEY_VARIABLE)


def _to_source(value: Any) -> "IndexSource":
    if is_url(value):
        return check_url(value)
    if isinstance(value, Path) and value.parts[:1] in (("http:",), ("https:",)):
        raise ValueError("give a URL as a string, and not as a pathlib.Path")
    if isinstance(value, str) and "://" in value and not value.startswith("gs://"):
        raise ValueError("give a local path, or a gs://, http:// or https:// URL")
    return to_location(value)


if TYPE_CHECKING:
    type IndexSource = str | Location
else:
    # Once validated, a server's URL is a string, and a folder never is.
    IndexSource = Annotated[
        str | Path,
        pydantic.PlainValidator(_to_source),
        pydantic.PlainSerializer(str, when_used="json"),
    ]


@contextlib.contextmanager
def open_retriever(
    source: IndexSource, settings: "OpenIndexSettings", *, seconds: float = 600, retries: int = 3
) -> Iterator["Index | RemoteIndex"]:
    """`settings` count for a folder; `seconds` and `retries` for a server."""
    if is_url(source):
        from criticr_jax.retrieval.remote import RemoteIndex, SearchFailed

        try:
            with RemoteIndex(str(source), seconds=seconds, retries=retries) as remote:
                yield remote
        except SearchFailed as error:
            raise CriticrError(f"{error} Check its log, and repeat the command.") from None
    else:
        from criticr_jax.retrieval.index import Index

        yield Index(source, settings)


def fingerprint_of(source: IndexSource) -> dict[str, Any]:
    """What a retriever serves, without loading an index."""
    from criticr_jax.data.folders import open_folder

    if isinstance(source, str):
        from criticr_jax.retrieval.remote import RemoteIndex

        with RemoteIndex(source, seconds=_SECONDS_TO_IDENTIFY) as remote:
            return remote.fingerprint
    folder = open_folder(source, "index")
    assert folder.result is not None
    return folder.inputs | folder.result["search"]
