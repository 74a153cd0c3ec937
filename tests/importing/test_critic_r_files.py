import collections

import pytest

import criticr_jax
from criticr_jax import CriticrError
from tests.records import papers_pairs

FAILED = "No documents found."
TRACE = "It lacks the cause."
JUDGE_PROMPTS = {
    "two calls": "Judge.\nRetrieved Documents:\n{}\nCritique of Retrieved Documents:\n{}\n\nReply.",
    "one call": "Judge.\n\nRetrieved Documents:\n{}\n\nCritique of Retrieved Documents:\n{}\n",
    "no trace": "\nQuery: q\nRetrieved Documents:\n{}\n\nOutput Format:\nyes or no\n",
    "lost": "",
}


def passage(title):
    return f'"{title} (sea)"\n' + f"{title} (a): b.\nOutput Format:\n" * 9 + "And so on..."


def listing(*titles):
    parts = (passage(title).partition("\n") for title in titles)
    return "".join(f"Doc {n} (Title: {p[0]}): {p[2]}\n" for n, p in enumerate(parts, 1))


def step(documents, accepted, judge="two calls", reply="<reason>why</reason>", name="i0"):
    suffix = "_1" * (judge == "two calls")
    return {
        "instruction": name,
        "query": "rewritten",
        "documents_snippet": documents[:200] + "..." * (len(documents) > 200),
        "is_satisfactory": accepted,
        "updated_feedback": "" if judge == "no trace" else TRACE,
        "evaluator_details": {
            f"evaluation_prompt{suffix}": JUDGE_PROMPTS[judge].format(documents, TRACE),
            f"evaluator_response{suffix}": reply,
        },
    }


def trajectory(*steps, **fields):
    call = {"refinement_steps": steps} if steps else {"documents": "Doc 1 (Title: No Title): Hi\n"}
    return {
        "question_idx": 7,
        "sample_idx": 0,
        "question": "Why tides?",
        "ground_truths": ["Moon"],
        "execution_trace": [
            {"type": "generation", "content": "<think>Look.</think><search>tides</search>"},
            {"type": "search_call", "initial_query": "tides", **call},
            {"type": "generation", "content": "<answer>The Moon</answer>"},
        ],
        "final_answer": "The Moon",
        "is_correct": False,
    } | fields


def mined(runs):
    counts = collections.Counter()
    pairs = [
        (pair.query, pair.instruction, pair.positive.contents, [n.contents for n in pair.negatives])
        for pair in papers_pairs(runs, counts)
    ]
    return pairs, counts


@pytest.mark.parametrize("judge", ["two calls", "one call", "no trace"])
def test_whole_passages_are_recovered_from_the_judges_prompt(convert, judge):
    steps = [step(listing("A", "B"), False, judge), step(FAILED, False, judge)]
    done = convert([trajectory(*steps, step(listing("C"), True, judge, name="i2"))])
    # The file calls this answer wrong, but it is right once normalised.
    assert mined(done.runs)[0] == [("tides", "i2", passage("C"), [passage("A"), passage("B")])]
    first, _ = done.runs[0].transcript.turns
    assert first.evidence == f"\n<information>{listing('C')}</information>\n"
    assert (first.thought, done.runs[0].searches[0].attempts[0].reason) == ("Look.", "why")
    assert done.result["attempts_without_passages"] == 1


def test_a_cut_snippet_is_counted_and_never_mined(convert, tmp_path):
    cut_positive = trajectory(step(listing("A"), False), step(listing("B"), True, "lost"))
    cut_negative = trajectory(step(listing("A"), False, "lost"), step(listing("B"), True))
    done = convert([cut_positive, cut_negative])
    pairs, counts = mined(done.runs)
    assert pairs == [("tides", "i0", passage("B"), [])]
    assert counts["attempts_with_cut_passages"] == done.result["attempts_with_cut_passages"] == 2
    assert counts["searches_with_cut_positive"] == 1
    with pytest.raises(CriticrError, match="saved cut short"):
        criticr_jax.mine(trajectories=convert([cut_positive]).out, out=tmp_path / "pairs")


def test_failures_of_the_judge_retriever_and_reasoner_are_kept_apart(convert):
    rows = [
        trajectory(step(listing("A"), False, reply=""), step(listing("B"), True)),
        trajectory(step(FAILED, True), sample_idx=2),
        trajectory(sample_idx=1, final_answer=None),
    ]
    runs = convert(rows).runs
    assert [(run.id, run.verdicts, run.end_reason) for run in runs] == [
        ("7", ["error", "yes"], "answer"),
        ("7#3", ["no"], "answer"),
        ("7#2", [], "no_action"),
    ]
    assert [hit.contents for hit in runs[2].searches[0].committed_passages] == ["Hi"]
    assert mined(runs)[0] == []


def test_training_lines_give_their_pairs_and_no_score(convert):
    def line(positives, negatives):
        def samples(listings):
            return [{"instruction": f"i{n}", "documents": text} for n, text in enumerate(listings)]

        return {
            "query": "tides",
            "positive_documents": samples(positives),
            "negative_documents": samples(negatives),
            "final_answer": "moon",
            "ground_truths": ["Moon"],
        }

    a, b, c = map(listing, "ABC")
    done = convert(
        [line([a, b], [c, FAILED, b, c]), line([], [a]), line([FAILED], []), line([a], [])]
    )
    assert mined(done.runs)[0] == [
        ("tides", "i1", passage("B"), [passage("C")]),
        ("tides", "i0", passage("A"), []),
    ]
    assert done.result["skipped"] == {"no_positive": 2}
    with pytest.raises(CriticrError, match="is a training file"):
        criticr_jax.eval(trajectories=done.out)
