from pathlib import Path

import pytest

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.arms import design_experiment
from criticr_jax.configs import RunConfig
from criticr_jax.data.trajectory_files import read_trajectories
from criticr_jax.retrieval.serving import serve_in_background
from tests import tiny
from tests.mock_llm import MockServer

CONFIGS = Path(__file__).parent.parent / "configs"
REQUIRED = {"corpus": "c", "out": "o", "reasoner": "r", "questions": "q"}


def design(**settings):
    return design_experiment(RunConfig(**REQUIRED | settings))


def test_the_papers_recipes_cover_its_grid_on_seven_data_sets_and_can_share_a_folder():
    arms = {}
    for path in (CONFIGS / "paper").glob("*.yaml"):
        recipe = criticr_jax.read_recipe(path, "run")
        assert len({Path(name).parent for name in recipe["eval_questions"]}) == 7
        for name, arm in design(**recipe).arms.items():
            assert arms.setdefault(name, arm) == arm
    played = {(arm.agent.reasoner, arm.agent.critic) for arm in arms.values()}
    assert len(played) == 3 * (3 + 1)
    alone = {(arm.retriever, arm.agent.k) for arm in arms.values() if arm.agent.critic == "none"}
    assert alone >= {(name, k) for name in ("base", "trained", "agentic-r") for k in (1, 3, 5)}
    assert all(
        arms[arm.against].agent.reasoner == arm.agent.reasoner
        for name, arm in arms.items()
        if "critic" in name
    )


def test_an_arm_changes_what_it_names_and_leaves_another_models_servers():
    urls = {"reasoner_url": "http://127.0.0.1:1/v1", "critic_url": "http://127.0.0.1:2/v1"}
    arms = {"other": {"critic": "d"}, "deep": {"refinements": 4}}
    experiment = design(**urls, critic="c", k=2, systems=["equal-budget", "no-feedback"], arms=arms)
    agents = {name: arm.agent for name, arm in experiment.arms.items()}
    assert (agents["equal-budget"].k, list(agents["equal-budget"].endpoints)) == (6, ["reasoner"])
    assert agents["deep"].endpoints["critic"].urls and not agents["other"].endpoints["critic"].urls
    (collected_by,) = experiment.trained.values()
    assert collected_by.agent == agents["deep"].model_copy(
        update={"refinements": 2, "traces": False}
    )


def test_servers_and_keys_stay_with_their_model():
    own, other = "https://own.invalid/v1", "https://other.invalid/v1"

    def places(arm, **settings):
        agent = design(reasoner_url=own, **settings, arms={"a": arm}).arms["a"].agent
        roles = agent.endpoints.values()
        return [(at.model, *at.urls, *map(agent.key_variable, at.urls)) for at in roles]

    ours, elsewhere = ("r", own, "CRITICR_API_KEY"), {"reasoner": "b", "reasoner_url": other}
    assert places(elsewhere, critic="r") == [("b", other, None), ours]
    assert places(elsewhere, critic_url=f"{own}/2") == [("b", other, None)] * 2
    assert places({"critic": "c", "critic_url": own}) == [ours, ("c", own, "CRITICR_API_KEY")]
    assert places(elsewhere | {"reasoner_key_variable": "CRITICR_B"})[1] == (
        "b",
        other,
        "CRITICR_B",
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arms": {"a": {"refinement": 1}}}, "In arms.a: Unknown setting refinement. Did you mean"),
        ({"arms": {"a": {"retriever": "e5"}}}, "In arms.a: There is no retriever e5"),
        ({"arms": {"a": {"against": "a"}}}, "against must be another arm"),
        ({"arms": {"train": {}}}, "train is one of run's own"),
        ({"variants": {"a": {"k": 2}}}, "In variants.a: Unknown setting k"),
        ({"variants": {"main": {}}}, "main is one of run's own"),
        ({"arms": {"../a": {}}}, "Bad value for arms"),
        ({"retrievers": {"a": {"model": "m", "index": "i"}}}, "In retrievers.a: Give it one of"),
        ({"retrievers": {"base": {"model": "m"}}}, "can only give an index"),
    ],
)
def test_a_mistaken_arm_is_named(settings, message):
    with pytest.raises(CriticrError, match=message):
        design(**settings)


def test_a_recipe_may_not_extend_itself(tmp_path):
    for name, other in ("ab", "ba"):
        (tmp_path / name).write_text(f"extends: {other}")
    with pytest.raises(CriticrError, match="extends itself"):
        criticr_jax.read_recipe(tmp_path / "a", "run")


def test_a_run_that_trains_nothing_compares_other_retrievers(corpus, index, tmp_path):
    questions = tiny.write_lines(tmp_path / "dev.jsonl", tiny.question_rows(12))
    with MockServer("m", context=None) as llm, serve_in_background(index) as url:
        results = criticr_jax.run(
            corpus=corpus,
            eval_questions=questions,
            reasoner="m",
            reasoner_url=llm.url,
            protocol="react",
            systems="equal-budget",
            retrievers={"base": {"index": url}, "words": {"kind": "bm25"}},
            arms={"words": {"retriever": "words", "against": "equal-budget"}},
            check_resources=False,
            out=(out := tmp_path / "run"),
        )
        expected = {
            "baseline": criticr_jax.search(index=url, questions=questions, k=1),
            "equal-budget": criticr_jax.search(index=url, questions=questions, k=3),
            "words": criticr_jax.search(index=out / "index-words", questions=questions, k=1),
        }
    assert list(results["systems"]) == list(expected) and results["training"] is None
    for name, hits in expected.items():
        runs = sorted(read_trajectories([out / "trajectories" / name]), key=lambda r: int(r.id[1:]))
        first = [[hit.id for hit in run.searches[0].attempts[0].passages] for run in runs]
        assert first == [[hit["id"] for hit in found] for found in hits]
        assert any(run.verdicts for run in runs) == (name == "words")
    assert "over equal-budget" in (out / "report.html").read_text()
    assert not (out / "index-base").exists()
