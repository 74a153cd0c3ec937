"""Pairs as numbers: each distinct text is tokenised once, and pairs point at texts.

Each process reads and tokenises only its share. They exchange digests and token ids, never text.
"""

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Sequence

import numpy as np

from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.hosts import ALONE, Hosts
from criticr_jax.data.pairs import Pair
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.tokens import Tokens

MOST_VALIDATION_PAIRS = 2000
_FEWEST_VALIDATION_PAIRS = 8
_TEXTS_AT_ONCE = 8192

# A query with its instruction, or a passage with None.
_Text = tuple[str, str | None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Examples:
    tokens: Tokens
    queries: np.ndarray  # int [pairs]: a row of `tokens`
    positives: np.ndarray  # int [pairs]
    negatives: np.ndarray  # int [pairs, most negatives]; -1 where a pair has fewer
    known_positives: dict[int, set[int]]
    """For each query, the texts that must never count against it."""
    questions: list[int]
    """A digest of each pair's question."""
    fingerprint: str


def index_pairs(
    numbered: Sequence[tuple[int, Pair]], embedder: Embedder, hosts: Hosts = ALONE
) -> Examples:
    """Takes this process's pairs, each with its place in the data.

    The result is the same however the pairs were shared out.
    """
    texts: dict[int, _Text] = {}

    def note(text: str, instruction: str | None = None) -> int:
        prompt = None if instruction is None else embedder.query_prompt(instruction)
        texts[digest := _digest(repr(prompt) + text)] = text, instruction
        return digest

    pairs = [
        (
            place,
            1 + len(p.negatives),
            *map(_digest, (p.question, p.query)),
            note(p.query, p.instruction),
        )
        for place, p in numbered
    ]
    passages = [
        (note(passage.contents), _digest(passage.id) if passage.id else 0)
        for _, pair in numbered
        for passage in (pair.positive, *pair.negatives)
    ]
    shared = hosts.gather_arrays(
        {
            "pairs": np.array(pairs, np.int64).reshape(-1, 5),
            "passages": np.array(passages, np.int64).reshape(-1, 2),
        }
    )
    order = np.argsort(shared["pairs"][:, 0], kind="stable")
    counts = shared["pairs"][:, 1]
    firsts = (np.cumsum(counts) - counts)[order]
    _, counts, questions, bare_queries, queries = shared["pairs"][order].T
    columns = np.arange(counts.max(initial=2))
    is_passage = columns < counts[:, None]
    contents, ids = shared["passages"][(firsts[:, None] + columns)[is_passage]].T
    digests, tokens = _tokenize_once(texts, embedder, hosts)
    table = np.full(is_passage.shape, -1)
    table[is_passage] = np.searchsorted(digests, contents)
    query_rows = np.asarray(np.searchsorted(digests, queries))
    known = _known_positives(bare_queries, table, ids, np.cumsum(counts) - counts)
    return Examples(
        tokens=tokens,
        queries=query_rows,
        positives=table[:, 0],
        negatives=_true_negatives(table[:, 1:], known),
        known_positives=dict(zip(query_rows.tolist(), known, strict=True)),
        questions=questions.tolist(),
        fingerprint=fingerprint_values(
            hashlib.sha256(part.tobytes()).hexdigest()
            for part in (counts, questions, queries, contents, ids)
        ),
    )


def split_by_question(
    questions: Sequence[object], fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rows for training and for validation. Too few to choose an epoch by are not held out."""
    room = min(MOST_VALIDATION_PAIRS, int(fraction * len(questions)))
    sizes = collections.Counter(questions)
    held_out = set()
    for question in sorted(sizes, key=lambda question: fingerprint_values([seed, question])):
        if sizes[question] <= room:
            held_out.add(question)
            room -= sizes[question]
    is_held_out = np.array([question in held_out for question in questions])
    if is_held_out.sum() < _FEWEST_VALIDATION_PAIRS:
        is_held_out[:] = False
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def oversample(examples: Examples, rows: np.ndarray, times: int) -> np.ndarray:
    has_negatives = examples.negatives[rows, 0] >= 0
    # Repeating every pair would only multiply the epochs.
    return rows if has_negatives.all() else np.repeat(rows, np.where(has_negatives, times, 1))


def _tokenize_once(
    texts: dict[int, _Text], embedder: Embedder, hosts: Hosts
) -> tuple[np.ndarray, Tokens]:
    """All processes' texts, by rising digest. The first process that has a text tokenises it."""
    own = np.array([(digest, hosts.index) for digest in texts], np.int64).reshape(-1, 2)
    held = hosts.gather_arrays({"texts": own})["texts"]
    digests, firsts = np.unique(held[:, 0], return_index=True)
    mine = digests[held[firsts, 1] == hosts.index].tolist()
    queries = [digest for digest in mine if texts[digest][1] is not None]
    passages = [digest for digest in mine if texts[digest][1] is None]
    parts = [embedder.tokenize([], "passage")]
    for some in itertools.batched(map(texts.__getitem__, queries), _TEXTS_AT_ONCE):
        parts.append(embedder.tokenize([t for t, _ in some], "query", [i or "" for _, i in some]))
    for some in itertools.batched(map(texts.__getitem__, passages), _TEXTS_AT_ONCE):
        parts.append(embedder.tokenize([text for text, _ in some], "passage"))
    tokens = Tokens.join(parts)
    shared = hosts.gather_arrays(
        {name: getattr(tokens, name) for name in ("ids", "lengths", "leading")}
        | {"digests": np.array(queries + passages, np.int64), "cut": np.array([tokens.truncated])}
    )
    order, lengths = np.argsort(shared["digests"]), shared["lengths"]
    return digests, Tokens(
        ids=shared["ids"],
        lengths=lengths[order],
        starts=(np.cumsum(lengths) - lengths)[order],
        leading=shared["leading"][order],
        truncated=int(shared["cut"].sum()),
    )


def _known_positives(
    queries: np.ndarray,  # int [pairs]: digests that leave the instruction out
    table: np.ndarray,  # int [pairs, passages]: the positive, the negatives, then -1
    ids: np.ndarray,  # int [passages]: the table's, row by row; 0 for no id
    firsts: np.ndarray,  # int [pairs]: each positive's place in `ids`
) -> list[set[int]]:
    # A passage is the same as another if it shares its id or its text.
    texts_of_id = collections.defaultdict(set)
    for identifier, text in zip(ids.tolist(), table[table >= 0].tolist(), strict=True):
        texts_of_id[identifier].add(text)
    known: dict[int, set[int]] = collections.defaultdict(set)
    positives = zip(queries.tolist(), ids[firsts].tolist(), table[:, 0].tolist(), strict=True)
    for query, identifier, text in positives:
        known[query] |= texts_of_id[identifier] if identifier else {text}
    return [known[query] for query in queries.tolist()]


def _true_negatives(given: np.ndarray, known: list[set[int]]) -> np.ndarray:
    negatives = np.full_like(given, -1)
    for row in np.flatnonzero(given[:, 0] >= 0):
        kept = [text for text in dict.fromkeys(given[row].tolist()) if text not in known[row]]
        negatives[row, : len(kept)] = kept
    return negatives


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
