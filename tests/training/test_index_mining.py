import collections
import dataclasses

import pytest

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.data.pair_dataset import read_pair_dataset
from criticr_jax.data.retriever import Hit
from criticr_jax.reporting.tables import mining_table
from criticr_jax.training.index_mining import complete_drafts
from criticr_jax.training.mining import draft_pairs
from criticr_jax.training.settings import MiningSettings
from tests import tiny
from tests.records import search, trajectory, write

# Other passages read "text a é" and so on.
TEXTS = {"P": "It is in Paris.", "L": "Lutetia, once", "C": "Text: a, é!", "Y": "yes it is"}


def hit(name):
    return Hit(name, 0.0, TEXTS.get(name, f"text {name} é"))


def searched(*attempts):
    made = search(*attempts)
    for attempt in made.attempts:
        attempt.passages = [hit(each.id) for each in attempt.passages]
    return made


@dataclasses.dataclass
class Ranking:
    names: str

    def search(self, queries, k, instructions=None):
        return [list(map(hit, self.names[:k])) for _ in queries]


def mined(ranking, *searches, fields=None, **settings):
    run = trajectory(
        **{"answer": "wrong"} | (fields or {}), searches=[searched(*s) for s in searches]
    )
    settings = MiningSettings(**settings)
    drafts = list(draft_pairs([run], settings, collections.Counter()))
    pairs, _ = complete_drafts(drafts, Ranking(ranking), settings)
    return sorted(p.positive.id + ":" + "".join(n.id for n in p.negatives) for p in pairs)


@pytest.mark.parametrize(
    ("ranking", "searches", "settings", "expected"),
    [
        ("bcd", [[("b", "yes")]], {}, ["b:c"]),
        ("bcde", [[("b", "yes")]], {"index_negatives": 2}, ["b:cd"]),
        ("bcd", [[("b", "yes")]], {"index_negatives": 0, "correct": "any"}, ["b:"]),
        ("bcd", [[("b", "yes")]], {"index_negatives": 0}, []),
        ("bcd", [[("b", "yes")]], {"correct": "em"}, []),
        # The critic's own rejections come first, and are not repeated.
        ("dcbe", [[("d", "no"), ("b", "yes")]], {}, ["b:d"]),
        ("dcbe", [[("d", "no"), ("b", "yes")]], {"index_negatives": 2}, ["b:dc"]),
        # No negative holds an answer, or was accepted or given to the reasoner in another search.
        ("bPLc", [[("b", "yes")]], {}, ["b:c"]),
        ("Pbc", [[("P", "no"), ("b", "yes")]], {}, ["b:c"]),
        ("bcd", [[("b", "yes")], [("c", "yes")]], {}, ["b:d", "c:d"]),
        ("bcd", [[("c", "no")], [("b", "yes")]], {}, ["b:d"]),
        ("aCd", [[("a", "yes")]], {}, ["a:d"]),
        ("bPL", [[("b", "yes")]], {}, ["b:"]),
    ],
)
def test_negatives_come_from_the_index_unless_they_may_be_relevant(
    ranking, searches, settings, expected
):
    assert mined(ranking, *searches, **settings) == expected


@pytest.mark.parametrize(
    ("searches", "settings", "expected"),
    [
        ([[("b", "no"), ("c", "no")]], {}, ["L:b"]),
        ([[("b", "no"), ("c", "no")]], {"answer_depth": 3}, []),
        ([[("b", "no"), ("c", "no")]], {"answer_depth": 0}, []),
        ([[("L", "no"), ("b", "no")]], {"index_negatives": 0}, ["L:b"]),
        ([[("b", None)]], {}, ["L:c"]),
        ([[("b", "error")]], {}, []),
        ([[("b", "no")], [("c", "no")]], {}, ["L:d"]),
        ([[("P", "no")], [("c", "no")]], {}, []),
        ([[("b", "no")], [("c", "yes")]], {}, ["c:d"]),
        ([[("b", "no")]], {"fields": {"answer": None}}, []),
        ([[("b", "no")]], {"fields": {"golden_answers": ["yes"]}}, []),
    ],
)
def test_a_last_search_that_failed_learns_the_best_hit_with_the_answer(
    searches, settings, expected
):
    assert mined("bcdLPY", *searches, **settings) == expected


def test_mine_searches_a_real_index_once_and_never_reads_gold_ids(
    index, passages, tmp_path, monkeypatch
):
    def runs(**fields):
        made = []
        for number, row in enumerate(tiny.question_rows(12)):
            own = search((str(number), "yes" if number % 2 else "no"))
            own.query = row["question"]
            made.append(trajectory(str(number), golden_answers=["w7"], searches=[own], **fields))
        return write(tmp_path / "t.jsonl", made)

    settings = {"index": index, "precision": "float32", "out": tmp_path / "pairs"}
    counts = criticr_jax.mine(trajectories=runs(), **settings)
    pairs = [pair for _, pair in read_pair_dataset(tmp_path / "pairs")]
    assert (counts["correct"], counts["pairs"], counts["missed_answers_found"]) == ("any", 12, 6)
    rankings = criticr_jax.Index(index).search([pair.query for pair in pairs], len(passages))
    for pair, ranked in zip(pairs, rankings, strict=True):
        holding = [each.id for each in ranked if "w7" in each.contents.split()]
        assert [n.id for n in pair.negatives] == [next(h.id for h in ranked if h.id not in holding)]
        assert pair.positive.id == holding[0] or int(pair.positive.id) % 2
    assert ["Missed answers", "kept", "a hit holds the answer", "6"] in mining_table(counts).rows

    monkeypatch.setattr(criticr_jax.Index, "__init__", None)
    assert criticr_jax.mine(trajectories=runs(gold_passage_ids=["p3"]), **settings) == counts
    with pytest.raises(CriticrError, match="index_negatives was 1"):
        criticr_jax.mine(trajectories=runs(), index_negatives=2, **settings)
    with pytest.raises(CriticrError, match="answer_depth needs the index"):
        criticr_jax.mine(trajectories=runs(), answer_depth=9, out=tmp_path / "other")


def test_only_a_pair_that_lacks_a_safe_negative_is_searched_for(monkeypatch):
    asked, search = [], Ranking.search
    monkeypatch.setattr(Ranking, "search", lambda *a: asked.extend(a[1]) or search(*a))
    # The second one's rejected passage holds the answer.
    found = mined("e", [("d", "no"), ("a", "yes")], [("P", "no"), ("b", "yes")], [("c", "yes")])
    assert (found, len(asked)) == (["a:d", "b:e", "c:e"], 2)
