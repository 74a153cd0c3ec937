"""Trajectories written out by the tests."""

import collections

from criticr_jax.data.retriever import Hit
from criticr_jax.data.trajectories import Attempt, Search, Trajectory
from criticr_jax.data.trajectory_files import to_line
from criticr_jax.training.mining import draft_pairs
from criticr_jax.training.settings import MiningSettings


def search(*attempts):
    """Each attempt is (passage ids as one string, verdict). The last is committed."""
    return Search(
        query="q0",
        attempts=[
            Attempt(
                query=f"q{number}",
                instruction=f"i{number}",
                passages=[Hit(id_, 0.0, f"text {id_} é") for id_ in ids],
                verdict=verdict,
            )
            for number, (ids, verdict) in enumerate(attempts)
        ],
        committed=len(attempts) - 1,
    )


def trajectory(id="1", answer="Paris", **fields):
    defaults = {
        "question": f"Question {id}?",
        "golden_answers": ["Lutetia", "paris"],
        "protocol": "search-r1",
    }
    end_reason = "error" if answer is None else "answer"
    return Trajectory(id=id, answer=answer, end_reason=end_reason, **defaults | fields)


def papers_pairs(trajectories, counts=None, **settings):
    """With no index."""
    settings = MiningSettings(index_negatives=0, answer_depth=0, **settings)
    drafts = draft_pairs(
        trajectories, settings, collections.Counter() if counts is None else counts
    )
    return [draft.pair(draft.positive, draft.negatives) for draft in drafts]


def write(path, trajectories):
    path.write_bytes(b"".join(map(to_line, trajectories)))
    return path
