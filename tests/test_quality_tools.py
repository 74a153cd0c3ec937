import numpy as np

from criticr_jax.data.passages import Passage
from tests import records


def test_a_shortlist_finds_the_hits_of_exact_search_and_encodes_few_passages(tool):
    random, encoded = np.random.default_rng(0), []
    base = random.normal(size=(20_000, 32)).astype(np.float32)
    turn = np.eye(32) + 0.1 * random.normal(size=(32, 32))
    trained = (base @ turn + 0.2 * random.normal(size=base.shape)).astype(np.float32)
    queries = random.normal(size=(200, 32)).astype(np.float32)

    class Embedder:
        def embed(self, texts, kind, instructions=None):
            rows = list(map(int, texts))
            encoded.extend(rows if kind == "passage" else [])
            return (trained if kind == "passage" else queries)[rows]

    passages = [Passage(str(row), str(row)) for row in range(len(base))]
    shortlist = tool("thrifty_agent").Shortlist(Embedder(), passages, base)
    shortlist.margins = 3
    found = [int(hits[0].id) for hits in shortlist.search(list(map(str, range(200))), 1)]
    truth = (queries @ trained.T).argmax(1)
    assert found == truth.tolist() and np.mean((queries @ base.T).argmax(1) == truth) < 0.5
    assert len(encoded) == len(set(encoded)) < len(base) / 2


def test_the_table_averages_seeds_and_keeps_a_left_out_data_set_apart(tool):
    def runs(found):
        return [
            records.trajectory(
                str(number),
                dataset="seen" if number < 10 else "other",
                gold_passage_ids=["a"],
                searches=[records.search(("a" if number < found else "b", None))],
            )
            for number in range(20)
        ]

    table = tool("quality_table").tabulate(
        {"base": [runs(2)], "ours": [runs(4), runs(15)]}, {"seen"}, []
    )
    rows = [[cell.split(" [")[0] for cell in line[2:-2].split(" | ")] for line in table.split("\n")]
    assert rows[2:4] == [
        ["**Gold recall** (10)", "0.200", "+0.500"],
        ["each seed", "", "+0.200, +0.800"],
    ]
    assert ["other, left out of training (10)", "0.000", "+0.250"] in rows
