import pytest

from criticr_jax import CriticrError
from criticr_jax.data import synthetic
from criticr_jax.data.folders import MANIFEST, claim_folder, open_folder
from criticr_jax.data.storage import write_atomically
from tests.tiny import edit_json


def test_other_inputs_are_refused_once_there_is_work_saying_what_differs(tmp_path):
    with claim_folder(tmp_path, "index", {"typo": 1}):
        pass
    with claim_folder(tmp_path, "index", {"encoder": {"pooling": "mean"}, "k": 1}):
        (tmp_path / "work").touch()
    with (
        pytest.raises(
            CriticrError, match=r"inputs: encoder\.pooling was 'mean' and is now 'cls'\. "
        ),
        claim_folder(tmp_path, "index", {"encoder": {"pooling": "cls"}, "k": 1}),
    ):
        pass


def test_a_folder_of_the_users_own_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with (
        pytest.raises(CriticrError, match="holds other files"),
        claim_folder(tmp_path, "index", {}),
    ):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr("criticr_jax.data.locks._SECONDS_TO_FREE", 0)


@pytest.mark.parametrize(
    ("inputs", "share"), [({"k": 1}, (0, 2)), ({"k": 1}, (1, 3)), ({"k": 1}, (0, 1)), ({}, (1, 2))]
)
def test_only_the_other_shards_of_a_job_may_write_with_it(tmp_path, no_waiting, inputs, share):
    with claim_folder(tmp_path, "trajectories", {"k": 1}, share=(0, 2)):
        with (
            pytest.raises(CriticrError, match="Another process"),
            claim_folder(tmp_path, "trajectories", inputs, share=share),
        ):
            pass
        with claim_folder(tmp_path, "trajectories", {"k": 1}, share=(1, 2)) as sibling:
            assert sibling.inputs == {"k": 1}
    with claim_folder(tmp_path, "trajectories", inputs, share=share) as later:
        assert later.inputs == inputs


def test_unfinished_other_and_newer_folders_are_not_opened(tmp_path):
    with claim_folder(tmp_path, "index", {}) as folder:
        with pytest.raises(CriticrError, match="unfinished"):
            open_folder(tmp_path, "index")
        folder.finish({"rows": 1})
    assert open_folder(tmp_path, "index").result == {"rows": 1}
    with pytest.raises(CriticrError, match="of kind pairs"):
        open_folder(tmp_path, "pairs")
    edit_json(tmp_path / MANIFEST, format_version=99)
    with pytest.raises(CriticrError, match=r"format version 99.*Upgrade"):
        open_folder(tmp_path, "index")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), write_atomically(path) as stream:
        stream.write(b"new")
        raise OSError("full")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


def test_the_sample_is_seeded_answerable_and_evaluated_on_unseen_entities():
    passages, training, evaluation = synthetic.generate(3)
    assert (passages, training, evaluation) == synthetic.generate(3) != synthetic.generate(4)
    contents = {passage["id"]: passage["contents"] for passage in passages}
    assert len(contents) == len(passages) == len(training) + len(evaluation)
    assert all(
        q.golden_answers[0] in contents[q.gold_passage_ids[-1]] for q in training + evaluation
    )
    assert {len(question.gold_passage_ids) for question in evaluation} == {1, 2}

    def names(questions):
        return {word for q in questions for word in q.question.split()[1:] if word.istitle()}

    assert not names(training) & names(evaluation)
