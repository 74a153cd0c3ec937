"""The best rows for each query. A tie goes to the earlier row."""

import numpy as np

Ranking = tuple[np.ndarray, np.ndarray]
"""The rows and scores of one query's hits, best first."""


class BestRows:
    """Keeps each query's k best over the parts of a corpus, in whatever order they come."""

    def __init__(self, queries: int, k: int) -> None:
        self._k = k
        self._rows = np.empty((queries, 0), np.int64)
        self._scores = np.empty((queries, 0), np.float32)

    def add(
        self,
        first_row: int,
        rows: np.ndarray,  # int [queries, hits], counted from `first_row`
        scores: np.ndarray,  # float32 [queries, hits]; NaN or -inf where there is no hit
    ) -> None:
        rows = np.hstack([self._rows, rows.astype(np.int64) + first_row])
        scores = np.hstack([self._scores, scores])
        best = np.lexsort((rows, -scores))[:, : self._k]
        self._rows, self._scores = (np.take_along_axis(part, best, 1) for part in (rows, scores))

    def add_scattered(
        self,
        first_row: int,
        queries: np.ndarray,  # int [hits], ascending: whose hit each is
        rows: np.ndarray,  # int [hits]
        scores: np.ndarray,  # float32 [hits]
    ) -> None:
        places = queries, np.arange(len(queries)) - queries.searchsorted(queries)
        shape = len(self._rows), places[1].max() + 1
        all_rows, all_scores = np.zeros(shape, np.int64), np.full(shape, -np.inf, np.float32)
        all_rows[places], all_scores[places] = rows, scores
        self.add(first_row, all_rows, all_scores)

    @property
    def kth_scores(self) -> np.ndarray:
        """-inf for a query with fewer than k hits."""
        if self._scores.shape[1] < self._k:
            return np.full(len(self._scores), -np.inf, np.float32)
        return self._scores[:, -1]

    def rankings(self) -> list[Ranking]:
        found = np.isfinite(self._scores).sum(1)
        return [(r[:n], s[:n]) for r, s, n in zip(self._rows, self._scores, found, strict=True)]
