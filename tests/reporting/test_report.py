import base64
import gzip
import json
import re
import shutil

import pytest

import criticr_jax
from criticr_jax.data.folders import claim_folder, write_json
from criticr_jax.data.retriever import Hit
from criticr_jax.data.trajectories import Transcript, Turn, Usage
from criticr_jax.evaluation import systems
from criticr_jax.evaluation.verdict import verdict_on_training
from criticr_jax.reporting import viewer
from criticr_jax.reporting.tables import critic_table, mining_table
from tests import records

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><b>bold</b>"
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]


def run_of(number, is_right):
    search = records.search(("a", "no"), ("b", "yes"))
    search.attempts[1].passages = [Hit("b", 0, f"Title\n{MARKUP}")]
    return records.trajectory(
        str(number),
        "Paris" if is_right else f"wrong {MARKUP}",
        dataset=("even", f"odd {MARKUP}")[number % 2],
        searches=[search],
        transcript=Transcript(
            turns=[Turn(text="", thought="I look."), Turn(text="", thought="I see.")]
        ),
        usage={"reasoner": Usage(calls=2, prompt_tokens=100, completion_tokens=10)},
    )


def write_run(folder, count):
    """Training fixes every fourth question, and breaks question 2 alone."""
    rights = {"baseline": lambda n: n % 4 == 2, "critic-embed": lambda n: n % 2 == 0 and n != 2}
    with claim_folder(folder, "run", {}) as claimed:
        scored = {}
        for name, is_right in rights.items():
            (out := folder / "trajectories" / name).mkdir(parents=True)
            runs = [run_of(number, is_right(number)) for number in range(count)]
            records.write(out / "trajectories.jsonl", runs)
            scored[name] = systems.score_trajectories(runs)
        summaries = {
            "baseline": systems.summarize(scored["baseline"]),
            "critic-embed": systems.summarize(scored["critic-embed"], scored["baseline"]),
        }
        rest = {
            "notes": [],
            "mining": None,
            "training": None,
            "provenance": {"strict_yes_no": False},
        }
        write_json(folder / "results.json", {"systems": summaries, **rest})
        claimed.finish({})
    return criticr_jax.report(folder=folder)["report"]


@pytest.mark.parametrize(
    ("low", "high", "finding"),
    [
        (0.002, 0.03, "is real"),
        (-0.03, -0.001, "worse"),
        (-0.01, 0.005, "no gain"),
        (-0.01, 0.02, "too small to tell"),
        (None, None, "too few"),
    ],
)
def test_the_verdict_follows_the_interval(low, high, finding):
    trained = {"questions": 50, "gain": {"f1": {"mean": 0.123, "low": low, "high": high}}}
    verdict = verdict_on_training({"critic-embed": trained})
    assert finding in verdict and ("0.123" in verdict) == (low is not None)


def test_the_critics_precision_and_recall_count_questions_with_gold_passages():
    searches = [
        records.search(("g", "no"), ("x", "no"), ("xg", "yes")),
        *[records.search(("y", "yes"))] * 2,
    ]
    runs = [
        records.trajectory("1", searches=searches, gold_passage_ids=["g"]),
        records.trajectory("2", searches=[records.search(("g", "yes"))]),
    ]
    table = critic_table({"s": systems.summarize(systems.score_trajectories(runs))})
    assert table.rows == [["s", "6", "66.7%", "33.3%", "50.0%"]]


def test_the_mining_table_accounts_for_every_trajectory_and_search(tmp_path):
    searches = [
        records.search(("a", "no"), ("b", "yes")),
        records.search(("a", "no")),
        records.search(("a", "error")),
    ]
    runs = [
        records.trajectory("1", searches=searches),
        records.trajectory("2", "Rome"),
        records.trajectory("3", None),
    ]
    mined = criticr_jax.mine(
        trajectories=records.write(tmp_path / "t.jsonl", runs), out=tmp_path / "pairs"
    )
    assert [(row[1], row[3]) for row in mining_table(mined).rows] == [
        *[("kept", "1"), ("dropped", "2")],
        *[("kept", "1"), ("dropped", "1"), ("dropped", "1")],
        ("kept", "1"),
    ]


def test_the_page_holds_every_question_and_opens_those_that_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(viewer, "MOST_OPENED", 11)
    write_run(tmp_path, 40)
    page = (tmp_path / "report.html").read_text()
    assert "<b>bold" not in page and "&lt;b&gt;bold" in page
    assert not re.search(r"(src|href)=\"(?!data:)", page)
    assert re.search(
        r"even</td><td>20</td><td>critic-embed</td><td>0.950, \+0.450 \[\+0.\d+, \+0.\d+\]", page
    )
    packed = re.search(r'octet-stream">(.*?)<', page)[1]
    questions = json.loads(gzip.decompress(base64.b64decode(packed)))["questions"]
    opened = {question["id"] for question in questions if "lines" in question}
    assert len(questions) == 40 and opened == {f"even/{n}" for n in (2, *range(0, 40, 4))}
    shutil.rmtree(tmp_path / "trajectories")
    criticr_jax.report(folder=tmp_path)
    assert "The gain from training is real" in (tmp_path / "report.html").read_text()


@pytest.mark.browser
def test_the_viewer_filters_searches_and_shows_markup_as_text(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    report, faults, requests = write_run(tmp_path, 200), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE
        ).new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"file://{report}")
        expect(page.locator("#count")).to_have_text("200 of 200 questions")
        page.select_option("#change", "fixed")
        expect(page.locator("#count")).to_have_text("50 of 200 questions")
        page.click("#more")
        expect(page.locator("#questions details")).to_have_count(50)
        page.fill("#search", "QUESTION 196?")
        expect(page.locator("#questions details")).to_have_count(1)
        page.fill("#search", "")
        page.select_option("#change", "broke")
        page.click("#questions summary")
        left, right = page.locator(".sides > div").nth(0), page.locator(".sides > div").nth(1)
        expect(left).to_contain_text("Answer: Paris")
        expect(right).to_contain_text(f"Title: {MARKUP}")
        assert page.title() == "criticr report" and not page.locator("#viewer img").count()
    assert not faults and requests == [f"file://{report}"]
