import asyncio
import concurrent.futures
import threading

import pytest

import criticr_jax
from criticr_jax import CriticrError
from tests.agent.conftest import QUESTIONS

NOTES = ["Dogs\nw1 bark", {"title": "Cats", "text": "w2 purr", "id": 7}, "Owls\nw3 hoot"]


@pytest.fixture
def models(server, llm):
    return {"reasoner": llm, "reasoner_url": server.url}


def test_asking_gives_what_collecting_does_from_threads_and_notebooks(
    collect, server, models, bm25
):
    collected = [(run.transcript, run.searches) for _, run in sorted(collect(server).items())]
    questions = [row["question"] for row in sorted(QUESTIONS, key=lambda row: row["id"])]

    async def cell():
        with (
            criticr_jax.Agent(retriever=bm25, **models) as agent,
            concurrent.futures.ThreadPoolExecutor(4) as pool,
        ):
            return agent, list(pool.map(agent.ask, questions))

    agent, asked = asyncio.run(cell())
    assert [(run.transcript, run.searches) for run in asked] == collected
    with pytest.raises(CriticrError, match="closed"):
        agent.ask("w1")


def test_plain_functions_serve_as_retriever_and_critic(server, models):
    judged = []

    def critic(question, query, passages, trace):
        judged.append((question, passages[0].contents, trace))
        return "purr" in passages[0].contents

    with criticr_jax.Agent(retriever=lambda _, k: NOTES[:k], critic=critic, **models) as agent:
        run = agent.ask("who w9")
    assert judged == [("who w9", text, "Now I know.") for text in (NOTES[0], "Cats\nw2 purr")]
    assert (run.answer, run.searches[0].committed_passages[0].id) == ("w9", "7")
    assert "judge" not in server.usage


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"retriever": lambda *_: [3]}, "The retriever gave 3"),
        ({"retriever": 3}, "a function"),
        ({"critic": lambda *_: "no"}, "The critic gave 'no'"),
        ({"reasoner": "other"}, "does not serve other"),
        ({"refinement": 1}, "Did you mean refinements"),
    ],
)
def test_mistakes_are_named_and_leave_no_thread(models, change, message):
    def ours():
        return [thread for thread in threading.enumerate() if "_work" in thread.name]

    before = ours()
    with (
        pytest.raises(CriticrError, match=message),
        criticr_jax.Agent(**models | {"retriever": lambda *_: NOTES} | change) as agent,
    ):
        agent.ask("who w9")
    assert ours() == before
