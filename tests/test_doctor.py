import json

import criticr_jax
from tests import processes
from tests.mock_llm import MockServer


def by_check(result):
    return [(found["check"], found["status"]) for found in result["checks"]]


def test_a_sound_set_up_has_no_problem(model, index, llm):
    with MockServer(llm) as server:
        result = criticr_jax.doctor(model=model, index=index, reasoner=llm, reasoner_url=server.url)
    assert result["problems"] == 0 and "jax" in result["versions"]
    expected = [(name, "ok") for name in ("model", "index", "reasoner", "critic")]
    assert by_check(result)[-4:] == expected and ("fused attention", "off") in by_check(result)
    assert ["messages" in body for _, body in server.requests] == [False, True]


def test_each_problem_has_its_remedy_and_the_status_is_1(llm, tmp_path, monkeypatch):
    monkeypatch.setenv("CRITICR_API_KEY", "secret")
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "file/cache"))
    with MockServer(llm) as failing, MockServer("other") as other:
        failing.fault = lambda *_: (500, {"error": "secret"})
        urls = failing.url, other.url, f"http://127.0.0.1:{processes.free_port()}/v1"
        flags = "--index", tmp_path, "--reasoner", llm, "--critic", "none", "--json"
        done = processes.criticr("doctor", *flags, "--reasoner-url", *urls, status=1)
    problems = [c["detail"] for c in json.loads(done.stdout)["checks"] if c["status"] == "problem"]
    remedies = (
        "Set JAX_COMPILATION",
        "Give the index",
        "mend the",
        "Name one of: other",
        "vllm serve",
    )
    for remedy, problem in zip(remedies, problems, strict=True):
        assert remedy in problem
    assert "secret" not in done.stdout + done.stderr
