"""A built index of any kind, opened for searching by text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from criticr_jax.data.cluster import keep_off_pod
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import open_folder
from criticr_jax.data.locations import Location, to_location
from criticr_jax.data.retriever import Hit, RankedList
from criticr_jax.retrieval.opening import fingerprint_of
from criticr_jax.retrieval.passage_store import PassageStore
from criticr_jax.retrieval.settings import OpenIndexSettings

if TYPE_CHECKING:
    from criticr_jax.data.words import TermCounts
    from criticr_jax.retrieval.dense import DenseSearch
    from criticr_jax.retrieval.sparse import Bm25Search

_MOST_PASSAGES_COUNTED, _PASSAGES_AT_ONCE = 1_000_000, 8192


class Index:
    """A `Retriever`. Instructions count only for an embedder that follows them."""

    def __init__(self, path: Location | str, settings: OpenIndexSettings | None = None) -> None:
        folder = open_folder(to_location(path), "index")
        assert folder.result is not None
        self.fingerprint = fingerprint_of(folder.path)
        keep_off_pod()
        self._store = PassageStore(folder.path)
        self._language: str = folder.inputs.get("language", "english")
        self._rank: Bm25Search | DenseSearch
        if folder.result["kind"] == "bm25":
            from criticr_jax.retrieval import sparse

            self._rank = sparse.Bm25Search(folder.path, self._language)
        else:
            from criticr_jax.retrieval import dense

            self._rank = dense.DenseSearch(folder, settings or OpenIndexSettings())

    def search(
        self, queries: Sequence[str], k: int, instructions: Sequence[str] | None = None
    ) -> list[list[Hit]]:
        if isinstance(queries, str) or k < 1:
            raise CriticrError("Give search a list of queries, and a k of at least 1.")
        return self._store.hits(self._rank(queries, k, instructions)) if queries else []

    def warm_up(self) -> None:
        """Compiles for queries of up to 128 tokens, and a k of up to 128, or 100 with ScaNN."""
        self._rank.warm_up()

    def ranked_lists(
        self, queries: Sequence[str], k: int, instructions: Sequence[str], vectors: int
    ) -> list[RankedList]:
        return self._rank.ranked_lists(queries, k, instructions, vectors)

    def term_counts(self) -> "TermCounts":
        """Over at most a million passages, evenly spaced."""
        from criticr_jax.data.words import TermCounts

        rows = range(0, len(self._store), -(-len(self._store) // _MOST_PASSAGES_COUNTED))
        spans = (rows[at : at + _PASSAGES_AT_ONCE] for at in range(0, len(rows), _PASSAGES_AT_ONCE))
        return TermCounts.of(map(self._store.contents, spans), self._language)
