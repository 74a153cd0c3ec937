import gzip
import json
import tracemalloc
import typing

import pytest

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.agent.protocols import PROTOCOLS
from criticr_jax.data.trajectory_files import read_trajectories
from criticr_jax.evaluation import tables
from criticr_jax.importing.settings import ConvertConfig

PLAIN = "".join(
    f"Question: {question}\nThought: So.\nAction: finish[{answer}]\n\n"
    for question, answer in [("Why tides?", "Moon"), ("Why days?", "Spin")]
)


def row(id, answer="Moon", **fields):
    output = f"<answer>{answer}</answer>"
    return {"id": id, "question": f"Why {id}?", "output": output, "answer": "Moon"} | fields


def test_every_protocol_can_be_named():
    names, _ = typing.get_args(ConvertConfig.model_fields["protocol"].annotation)
    assert set(typing.get_args(names)) == set(PROTOCOLS)


def test_runs_of_one_id_are_all_kept_and_separate_folders_pair(convert):
    strong, weak = [row(1), row(2)], [row(2, "Sun"), row(1)]
    gain = criticr_jax.eval(trajectories=convert(strong).out, baseline=convert(weak).out)["gain"]
    assert gain["em"]["mean"] == 0.5
    both = convert([*strong, row("1#2")], [*weak, row(1, dataset="other")])
    assert [run.id for run in both.runs] == ["1", "2", "1#2", "2#2", "1#3", "1"]
    assert both.result["repeated_ids"] == 2
    notes = tables.caveats({"both": criticr_jax.eval(trajectories=both.out)})
    assert notes[0].startswith("both: 2 of 6 runs repeat a question")


def test_missing_gold_answers_never_pass_for_wrong_answers(convert, tmp_path):
    bare = convert(PLAIN)
    assert bare.result["without_gold_answers"] == 2
    with pytest.raises(CriticrError, match=r"No trajectory has gold answers.*--questions"):
        criticr_jax.eval(trajectories=bare.out)
    with pytest.raises(CriticrError, match=r"2 have no gold answers.*--questions"):
        criticr_jax.mine(trajectories=bare.out, out=tmp_path / "pairs")
    questions = [
        {"id": "q9", "question": "why tides", "answer": "moon", "gold_passage_ids": ["p1"]},
        {"question": "why days", "answer": "spin"},
        {"question": "why, days", "answer": "light"},
    ]
    done = convert(PLAIN, questions=questions)
    assert (done.runs[0].id, done.runs[0].question) == ("q9", "why tides")
    scores = criticr_jax.eval(trajectories=done.out)
    assert scores["em"] == 1 and "gold_recall" not in scores
    assert tables.caveats({"a": scores})[0].startswith("a: 1 of 2 have no gold answers")


@pytest.mark.parametrize(
    ("text", "newline"),
    [(PLAIN, "\r\n"), (PLAIN, "\r"), ("".join(json.dumps(row(n)) + "\n" for n in "ab"), "\r\n")],
)
def test_compression_a_bom_and_line_ends_change_nothing(convert, tmp_path, text, newline):
    path, out = tmp_path / "runs.gz", tmp_path / "windows"
    path.write_bytes(gzip.compress(text.replace("\n", newline).encode("utf-8-sig")))
    criticr_jax.convert(files=path, out=out)
    actual, expected = (
        [run.model_dump(exclude={"source": {"file"}}) for run in runs]
        for runs in (read_trajectories([out]), convert(text).runs)
    )
    assert len(actual) == 2 and actual == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "Why', "not valid JSON.*--skip-bad-lines"),
        ('{"text": "a"}', "unknown schema. Keys found: text. Keys accepted: question with output"),
        ('{"question": " ", "output": "a"}', "question: the value is empty"),
        ('{"question": "a", "output": 3}', "output: .* string. Mend the line"),
        ('{"question": "a", "execution_trace": [{}]}', "execution_trace.0: .*type"),
    ],
)
def test_a_bad_line_stops_the_command_or_is_recorded(convert, line, message):
    text = "\n".join([json.dumps(row(1)), "", line, json.dumps(row(2)), line])
    with pytest.raises(CriticrError, match=rf"input\d, line 3: {message}"):
        convert(text)
    done = convert(text, skip_bad_lines=True)
    assert [run.source.line for run in done.runs] == [1, 4]
    assert [(n["line"], n["reason"]) for n in done.skipped] == [(3, "bad_line"), (5, "bad_line")]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("\n", "is empty"),
        ("id,text\n1,a\n", "line 1: no prompt"),
        ("Examples follow.\n" + PLAIN, "line 1: examples cannot be told from runs"),
        (b"\xe9" + PLAIN.encode(), "line 1: .*not UTF-8"),
    ],
)
def test_a_file_with_no_run_is_refused(convert, contents, message):
    with pytest.raises(CriticrError, match=message):
        convert(PLAIN, contents)


def test_repeating_is_safe_after_a_failure_and_after_success(tmp_path):
    path, out = tmp_path / "runs.jsonl", tmp_path / "out"
    path.write_text(json.dumps(row(1)) + "\n{")
    with pytest.raises(CriticrError, match="line 2"):
        criticr_jax.convert(files=path, out=out)
    result = criticr_jax.convert(files=path, out=out, skip_bad_lines=True)
    written = (out / "trajectories.jsonl").stat().st_ino
    assert criticr_jax.convert(files=path, out=out, skip_bad_lines=True) == result
    assert (out / "trajectories.jsonl").stat().st_ino == written
    path.write_text(json.dumps(row(2)))
    with pytest.raises(CriticrError, match="other inputs: files was"):
        criticr_jax.convert(files=path, out=out, skip_bad_lines=True)


@pytest.mark.parametrize("as_json", [True, False])
def test_memory_does_not_grow_with_the_file(convert, tmp_path, as_json):
    convert(PLAIN)
    output = f"Action: search[a]\nObservation: {'word ' * 4000}\nAction: finish[b]\n"
    one = json.dumps(row(1, output=output)) + "\n" if as_json else f"Question: Why?\n{output}"

    def measure_peak(run_count):
        (path := tmp_path / f"runs-{run_count}").write_text(one * run_count)
        tracemalloc.start()
        try:
            result = criticr_jax.convert(files=path, out=tmp_path / f"out-{run_count}")
            assert result["searches"] == run_count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # A difference, since the constant part holds I/O buffers, whose size depends on the Python.
    small_peak = measure_peak(100)
    assert measure_peak(300) - small_peak < 200 * len(one) / 20
