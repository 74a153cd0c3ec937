import pytest

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.data.pair_dataset import read_pair_dataset
from tests import processes
from tests.records import papers_pairs, search, trajectory, write


def mined(*trajectories, **settings):
    return papers_pairs(trajectories, **settings)


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [
        ([("a", "yes")], [("a", "")]),
        ([("a", "no"), ("b", "no"), ("c", "yes")], [("c", "ab")]),
        ([("a", "no"), ("b", "no")], []),
        ([("a", None)], []),
        ([("a", "no"), ("b", "error")], []),
        ([("a", "no"), ("a", "no"), ("b", "no"), ("b", "yes")], [("b", "a")]),
        ([("ab", "no"), ("cd", "no"), ("ef", "no"), ("bg", "yes")], [("b", "acd"), ("g", "acd")]),
    ],
)
def test_each_pattern_of_verdicts_gives_the_methods_pairs(attempts, expected):
    pairs = mined(trajectory(searches=[search(*attempts)]))
    assert [(p.positive.id, "".join(n.id for n in p.negatives)) for p in pairs] == expected


def test_the_original_query_goes_with_the_accepted_instruction():
    run = trajectory(searches=[search(("a", "no"), ("b", "yes"))])
    assert [(pair.query, pair.instruction) for pair in mined(run)] == [("q0", "i1")]
    assert mined(run, default_instruction=True)[0].instruction == "i0"
    both = mined(run, default_instruction=True, rewritten_queries=True)
    assert [(pair.query, pair.instruction) for pair in both] == [("q0", "i0"), ("q1", "i1")]


def starts_with_in(answer, golden_answers, question):
    return answer.startswith("in")


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, "0"),
        ({"correct": "any"}, "01234"),
        ({"correct": "f1", "f1_threshold": 0.6}, "01"),
        ({"correct": "contains"}, "012"),
        ({"correct": starts_with_in}, "1"),
        ({"correct": "tests.training.test_mining:starts_with_in"}, "1"),
    ],
)
def test_the_test_of_a_correct_answer_is_pluggable(settings, kept):
    answers = ["The Paris!", "in Paris", "it is in Paris", "Parisian", None]
    runs = [trajectory(answer=a, searches=[search((str(n), "yes"))]) for n, a in enumerate(answers)]
    assert "".join(pair.positive.id for pair in mined(*runs, **settings)) == kept


def test_the_dataset_reads_back_by_folder_and_is_never_reused_for_other_input(tmp_path):
    searches = [
        search(("a", "yes")),
        search(("a", "no"), ("b", "no"), ("c", "yes")),
        search(("d", "error")),
    ]
    runs = [trajectory("1", searches=searches), trajectory("2", "wrong", searches=searches)]
    path, out = write(tmp_path / "t.jsonl", runs), tmp_path / "pairs"
    counts = criticr_jax.mine(trajectories=path, out=out)
    assert (counts["correct"], counts["pairs"], counts["pairs_with_negatives"]) == ("em", 2, 1)
    assert (counts["correct_trajectories"], counts["searches_with_critic_error"]) == (1, 1)
    assert criticr_jax.mine(trajectories=path, out=out) == counts
    write(path, [trajectory("3", searches=searches)])
    with pytest.raises(CriticrError, match="other inputs: pairs was"):
        criticr_jax.mine(trajectories=path, out=out)
    moved = out.rename(tmp_path / "moved")
    whole = read_pair_dataset(moved)
    assert len(whole) == 2 and {pair for _, pair in whole} == set(mined(*runs))
    assert [read_pair_dataset(moved, (share, 3)) for share in range(3)] == [
        [],
        whole[:1],
        whole[1:],
    ]


def test_a_full_disk_is_named_and_mining_then_resumes(tmp_path):
    runs = [trajectory(str(id_), searches=[search(("a", "yes"))]) for id_ in range(2000)]
    path, out = write(tmp_path / "t.jsonl", runs), tmp_path / "pairs"
    error = processes.on_full_disk(100_000, "mine", "--trajectories", path, "--out", out)
    assert f"{out} could not be written" in error and not list(out.rglob("*.array_record*"))
    assert criticr_jax.mine(trajectories=path, out=out)["pairs"] == 2000
    assert len(read_pair_dataset(out)) == 2000


def test_evaluation_questions_are_left_out_and_counted(tmp_path):
    runs = [trajectory(id_, searches=[search((id_, "yes"))]) for id_ in "12"]
    (held_out := tmp_path / "dev.csv").write_text("question\nthe QUESTION 1")
    path, out = write(tmp_path / "t.jsonl", runs), tmp_path / "pairs"
    counts = criticr_jax.mine(trajectories=path, eval_questions=held_out, out=out)
    assert (counts["held_out_trajectories"], counts["pairs"]) == (1, 1)
    assert read_pair_dataset(out)[0][1].positive.id == "2"


def test_the_dataset_needs_no_tensorflow_pytorch_or_network(tmp_path):
    code = """if True:
        import pathlib, sys
        lookups = []
        sys.addaudithook(lambda name, _: name == "socket.getaddrinfo" and lookups.append(name))
        import criticr_jax
        from criticr_jax.data.pair_dataset import read_pair_dataset
        criticr_jax.mine(trajectories=sys.argv[1], out=sys.argv[2])
        print(read_pair_dataset(pathlib.Path(sys.argv[2]))[0][1].positive.id, lookups)
        print({"tensorflow", "torch"} & set(sys.modules))"""
    path = write(tmp_path / "t.jsonl", [trajectory(searches=[search(("a", "yes"))])])
    assert processes.python(code, path, tmp_path / "pairs") == "a []\nset()\n"


@pytest.mark.parametrize(
    ("answer", "verdict", "remedy"),
    [
        ("wrong", "yes", "--correct"),
        ("Paris", None, "with a critic"),
        ("Paris", "no", "accepted nothing"),
    ],
)
def test_mining_nothing_says_why(tmp_path, answer, verdict, remedy):
    path = write(
        tmp_path / "t.jsonl", [trajectory(answer=answer, searches=[search(("a", verdict))])]
    )
    with pytest.raises(CriticrError, match=f"No pair was mined.*{remedy}"):
        criticr_jax.mine(trajectories=path, out=tmp_path / "pairs")
