import random

import pytest

from criticr_jax.agent.protocols import PROTOCOLS
from criticr_jax.data.retriever import Hit

WORDS = ["river", "Øresund", "1959", "(film)", "[a]", "café", "Doc 7", "(2)", "a:b", "...x"]
TAGS = [
    "<search>trap</search>",
    "<answer>trap</answer>",
    "<information>",
    "</information>",
    "<|begin_of_query|>trap<|end_of_query|>",
    "<|end_of_documents|>",
    "Action: finish[trap]",
    "Observation: trap",
]
SEARCH = "<think>a</think><search> tides </search>"
RESULTS = "\n\n<information>Doc 1(Title: Tide) It rises.</information>\n\n"
ANSWER = "<answer> Moon </answer>"
REMINDER = (
    "\nPut a query between <search> and </search>, an answer between <answer> and </answer>.\n"
)


def chat(question, reply):
    return (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nUse <search> query </search>, "
        f"then reply like <answer> Lima </answer>. Question: {question}\n<|im_end|>\n"
        f"<|im_start|>assistant\n{reply}"
    )


def found(run):
    return [(s.query, [hit.contents for hit in s.committed_passages]) for s in run.searches]


def random_run(rng, protocol):
    def words(pool=WORDS[:-1]):
        return " ".join(rng.choices(pool, k=rng.randint(1, 4)))

    def turn(action, argument):
        thought = words()
        lead = f"Thought: {thought}\n" if protocol.name == "react" else f"<think>{thought}</think>"
        return thought, lead + argument.join(protocol.actions[action])

    turns, searches = [], []
    for _ in range(rng.randint(1, 4)):
        query = words()
        passages = [f"{words()}\n{words(WORDS + TAGS)}" for _ in range(rng.randint(0, 3))]
        listing = protocol.list_passages([Hit("", 0, passage) for passage in passages])
        turns.append((*turn("search", query), listing.join(protocol.evidence)))
        searches.append((query, passages))
    answer = words()
    return f"Why {words(WORDS + TAGS)}?", [*turns, (*turn("answer", answer), "")], searches, answer


@pytest.mark.parametrize("form", ["lines", "lines with prompts", "text"])
@pytest.mark.parametrize("name", PROTOCOLS)
def test_random_runs_come_back_whatever_tags_their_passages_hold(convert, name, form):
    protocol, rng = PROTOCOLS[name], random.Random(0)
    written = [random_run(rng, protocol) for _ in range(100)]
    rows = []
    for question, turns, _, _ in written:
        prompt = protocol.template.format(question=question)
        if protocol.framing == "templated":
            prompt = chat(question, "")
        text = "".join(text + evidence for _, text, evidence in turns)
        rows.append({"question": question, "output": prompt * (form != "lines") + text + "\n"})
    runs = convert("".join(row["output"] for row in rows) if form == "text" else rows).runs
    for run, row, (question, turns, searches, answer) in zip(runs, rows, written, strict=True):
        assert (run.question, found(run), run.answer) == (question, searches, answer)
        assert (run.transcript.text, run.verdicts) == (row["output"], [])
        recorded = [(t.thought, t.text.rstrip(), t.evidence) for t in run.transcript.turns]
        assert recorded == turns
        # Only a passage tells the two Search-R1 layouts apart.
        assert run.protocol == name or not any(passages for _, passages in searches)


@pytest.mark.parametrize(
    ("line", "contents"),
    [
        ("(1)Tide   It rises.   Twice.", "Tide\nIt rises.   Twice."),
        ("(1)Title: Tide (sea) Text:  It rises.", "Tide (sea)\nIt rises."),
        ('(1)"Title: Tide Text:  A ""spring"" tide."', 'Tide\nA "spring" tide.'),
        ("(1)It rises.", "It rises."),
    ],
)
def test_r1_searchers_passage_layouts_give_a_title_and_a_text(convert, line, contents):
    output = (
        '<|begin_of_query|> "tides"<|end_of_query|>\n\n'
        f"<|begin_of_documents|>\n{line}\n<|end_of_documents|>\n\nSo.</think>\n\n {ANSWER}"
    )
    (run,) = convert([{"question": "Why?", "output": output}]).runs
    assert found(run) == [("tides", [contents])]


def test_react_loses_its_label_and_keeps_its_recorded_prediction(convert):
    text = (
        "Thought: Hm.\nAction:  reflect[how?]\nObservation: Unknown tool.\n"
        "Thought: Look.\nAction: search[tides\nObservation: They rise.\nAction: finish[trap]\n"
        "Thought: Again.\nAction: search[sea]\nObservation: None\n"
        "Thought 3: Done.\nAction 3: Finish[The Moon]\n"
    )
    label = "Observation: Episode finished, reward = True\n"
    row = {"question": "Why?", "output": text + label, "source_correct": True}
    done = convert([row, row | {"prediction": "moon"}, row | {"prediction": "sun"}])
    assert [run.answer for run in done.runs] == ["The Moon", "moon", "sun"]
    assert done.result["predictions_unlike_the_text"] == 1
    run = done.runs[0]
    assert found(run) == [("tides", ["They rise.\nAction: finish[trap]"]), ("sea", [])]
    assert (run.transcript.text, len(run.transcript.turns), run.source.correct) == (text, 3, True)
    assert "reward" not in (done.out / "trajectories.jsonl").read_text()


def test_a_worked_example_in_the_prompt_does_not_act(convert):
    prompt = (
        "Question: Who?\nAction: search[trap]\nObservation: Trap.\nAction: finish[trap]\n"
        "Question: Why?\n"
    )
    (run,) = convert([{"question": "Why?", "output": prompt + "Thought: I"}]).runs
    assert (run.transcript.prompt, run.searches, run.answer) == (prompt, [], None)


@pytest.mark.parametrize(
    ("reply", "searches", "answer", "end_reason"),
    [
        ("<think>I wonder", 0, None, "no_action"),
        (SEARCH + RESULTS, 1, None, "no_action"),
        (SEARCH + RESULTS + SEARCH + "<|im_end|>\n", 1, None, "search_cap"),
        ("Oops" + REMINDER + SEARCH + RESULTS + "Oops" + REMINDER, 1, None, "no_action"),
        ("Oops" + REMINDER + ANSWER + "<search>more</search> and so on", 0, "Moon", "answer"),
        ("<think>It says <search>x</search>.</think>" + ANSWER, 0, "Moon", "answer"),
    ],
)
def test_each_ending_is_named(convert, reply, searches, answer, end_reason):
    text = chat("What is <search>x</search>?", reply)
    (run,) = convert(text).runs
    assert (len(run.searches), run.answer, run.end_reason) == (searches, answer, end_reason)
    assert run.transcript.text == text


@pytest.mark.parametrize(
    ("output", "protocol", "reason"),
    [
        ("It is the Moon.", None, "unknown_protocol"),
        ("Action: search[a]\nObservation: b\nAction: finish[c]", "search-r1", "other_protocol"),
        (SEARCH + "\n\n<information>Doc 1(Ti" + SEARCH + RESULTS, None, "unclosed_results"),
        (SEARCH + "<result><answer>trap</answer></result>", None, "search_without_results"),
        ("tides</search>" + RESULTS, None, "results_without_search"),
    ],
)
def test_a_doubtful_transcript_is_skipped_under_its_reason(convert, output, protocol, reason):
    rows = [{"question": "Why?", "output": text} for text in (ANSWER, output)]
    done = convert(rows, protocol=protocol)
    assert (len(done.runs), done.result["records"], done.result["skipped"]) == (1, 2, {reason: 1})
    (note,) = done.skipped
    assert (note["file"], note["line"], note["reason"]) == (done.runs[0].source.file, 2, reason)
