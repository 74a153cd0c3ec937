"""What the /retrieve server and its client agree on: the limits, and the token."""

import os
import re

from criticr_jax.data.errors import CriticrError

KEY_VARIABLE = "CRITICR_RETRIEVER_KEY"
OWN_HEADER = "X-Criticr-Retriever"
"""Marks a reply as our server's, whose health route says what it serves."""

MOST_HITS = 10_000
"""For one query."""
# Search-R1's GRPO recipe sends up to 2,560 queries of up to 500 tokens in one request.
MOST_QUERIES = 8192
MOST_BODY_BYTES = 16 * 2**20
MOST_HITS_IN_ALL = 2**18
"""Queries times topk, in one request."""
MOST_CHARACTERS = 2**15
"""Longer queries and instructions are cut. Refusing one would end a client's training run."""


def read_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]{0,4096}", key):
        raise CriticrError(
            f"{KEY_VARIABLE} cannot be sent in a header. "
            "Use at most 4,096 ASCII characters, with no spaces."
        )
    return key or None
