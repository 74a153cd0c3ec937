"""Checks the URL of a server."""

import re
import urllib.parse


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def plain_url(url: str, *, example: str, key_variable: str) -> str:
    """No message repeats the URL, which may hold a secret."""
    try:
        parts = urllib.parse.urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        well_formed = is_url(url) and host and parts.port != 0 and not re.search(r"\s", url)
    except ValueError:
        well_formed = False
    if not well_formed:
        raise ValueError(f"write a URL like {example}")
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise ValueError(
            f"a URL may not carry a password or a query; put a token in {key_variable}"
        )
    return url.rstrip("/")
