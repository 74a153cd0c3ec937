import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import sentence_transformers
import torch
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

from tests.manual import ROOT


def run(program, arguments):
    command = [sys.executable, ROOT / "tools" / program, *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(params=["minilm", "stella"])
def narrow_model(request, tool, tmp_path, monkeypatch):
    """Of each architecture that the benchmarks use."""
    monkeypatch.setitem(tool("workloads").SIZES, request.param, (32, 2, 2, 64))
    tool("workloads").write_random_model(tmp_path / "model", request.param)
    return str(tmp_path / "model")


def attend_text_by_text(query, key, value, offsets, _key_offsets, max_length, *_, scale, **_more):
    """Has the signature of PyTorch's flash attention kernel, which needs a GPU."""
    assert offsets.dtype == torch.int32 and max_length == offsets.diff().max()
    assert query.dtype == key.dtype == value.dtype
    output = torch.empty_like(query)
    for start, stop in itertools.pairwise(offsets.tolist()):
        scores = torch.einsum("qhd,khd->hqk", query[start:stop], key[start:stop]) * scale
        output[start:stop] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[start:stop])
    return output, torch.zeros(query.shape[1], len(query)), *torch.zeros(3, 1)


def differentiate_text_by_text(
    gradient, query, key, value, _out, _lse, offsets, *_, scale, **_more
):
    """Has the signature of that kernel's backward pass."""
    results = tuple(torch.empty_like(part) for part in (query, key, value))
    for start, stop in itertools.pairwise(offsets.tolist()):
        g, q, k, v = (part[start:stop].transpose(0, 1) for part in (gradient, query, key, value))
        weights = (q @ k.mT * scale).softmax(-1)
        scores = weights * (g @ v.mT - (g * (weights @ v)).sum(-1, keepdim=True)) * scale
        for result, part in zip(results, (scores @ k, scores.mT @ q, weights.mT @ g), strict=True):
            result[start:stop] = part.transpose(0, 1)
    return results


@pytest.fixture
def flash_attention_on_cpu():
    """Replaces the kernels alone, so that varlen_attn and its custom operators are PyTorch's."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", attend_text_by_text, "CPU")
        library.impl("_flash_attention_backward", differentiate_text_by_text, "CPU")
        yield
    torch.compiler.reset()


def load_amplified_model(path):
    """With large weights, so that attending to another text would show."""
    model = sentence_transformers.SentenceTransformer(path, device="cpu").eval()
    for weight in model.parameters():
        weight.data *= 1 + 9 * (weight.ndim == 2)
    return model


def get_gradients(loss, model):
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.usefixtures("flash_attention_on_cpu")
@pytest.mark.parametrize("style", ["Padded", "Unpadded", "UnpaddedByColumn"])
def test_each_loop_gives_the_vectors_of_sentence_transformers(tool, narrow_model, style):
    texts, model = tool("workloads").queries(6), load_amplified_model(narrow_model)
    expected = model.encode(texts, normalize_embeddings=True, convert_to_tensor=True)
    encoder = getattr(tool("torch_encoders"), style)(model)
    torch.testing.assert_close(encoder(encoder.prepare([texts[:2], texts[2:]])), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("flash_attention_on_cpu")
@pytest.mark.parametrize("style", ["Compiled", "CompiledByLayer"])
def test_one_compiled_graph_gives_the_padded_gradients_at_every_length(tool, narrow_model, style):
    model, reference = load_amplified_model(narrow_model), load_amplified_model(narrow_model)
    encoder = getattr(tool("torch_encoders"), style)(model)
    counter = CompileCounterWithBackend("aot_eager")
    encoder.compile(backend=counter)
    for word_count, stance in ((5, "default"), (9, "fail_on_recompile"), (17, "fail_on_recompile")):
        texts = [" ".join(text.split()[:word_count]) for text in tool("workloads").queries(3)]
        texts.append("aaab")
        with torch.compiler.set_stance(stance):
            actual = encoder(encoder.prepare([texts]))[:, 0].sum()
        vectors = reference(reference.preprocess(texts))["sentence_embedding"]
        expected = torch.nn.functional.normalize(vectors)[:, 0].sum()
        torch.testing.assert_close(get_gradients(actual, model), get_gradients(expected, reference))
    assert counter.frame_count > 0


@pytest.mark.usefixtures("flash_attention_on_cpu")
def test_unpadded_encoding_gives_the_padded_vectors(tool, narrow_model):
    texts, model = tool("workloads").queries(7), load_amplified_model(narrow_model)
    expected = model.encode(texts)
    assert tool("unpadding").enable_unpadding(model)
    token_count = sum(map(len, model.tokenizer(texts, truncation=True).input_ids))
    assert model.preprocess(texts)["input_ids"].shape == (1, token_count)
    # The last batch has one text, which sentence-transformers does not flatten.
    np.testing.assert_allclose(model.encode(texts, batch_size=3), expected, atol=1e-5)


@pytest.mark.usefixtures("flash_attention_on_cpu")
def test_the_merged_loss_has_the_padded_gradients_from_one_pass(tool, narrow_model):
    texts, model = tool("workloads").queries(9), load_amplified_model(narrow_model)
    columns, passes = [texts[:3], texts[3:6], texts[6:]], []
    padded_loss = MultipleNegativesRankingLoss(model)(map(model.preprocess, columns), None)
    expected = get_gradients(padded_loss, model)
    tool("unpadding").enable_unpadding(model)
    model.register_forward_hook(lambda *_: passes.append(1))
    loss = tool("unpadding").MergedRankingLoss(model)(map(model.preprocess, columns), None)
    torch.testing.assert_close(get_gradients(loss, model), expected, atol=1e-4, rtol=1e-4)
    assert len(passes) == 1


@pytest.mark.usefixtures("flash_attention_on_cpu")
def test_a_classifier_is_unpadded_only_once_split_and_keeps_its_scores(tool, tmp_path, capsys):
    tool("workloads").write_random_model(tmp_path / "base", "tiny")
    model = sentence_transformers.CrossEncoder(str(tmp_path / "base"), num_labels=1, device="cpu")
    for weight in model.parameters():
        weight.data *= 1 + 9 * (weight.ndim == 2)
    model.save(str(tmp_path / "classifier"), create_model_card=False)
    model = sentence_transformers.CrossEncoder(str(tmp_path / "classifier"), device="cpu")
    pairs = list(itertools.pairwise(tool("workloads").queries(6)))
    expected = model.predict(pairs)

    assert not tool("unpadding").enable_unpadding(model)
    assert "cannot unpad sequence-classification" in capsys.readouterr().err
    np.testing.assert_allclose(model.predict(pairs), expected, atol=1e-5)
    split = tool("unpadding").split_classifier(model)
    assert tool("unpadding").enable_unpadding(split)
    np.testing.assert_allclose(split.predict(pairs), expected, atol=1e-5)


def test_a_texts_operations_are_those_that_pytorch_counts(tool, narrow_model):
    options = {"device": "cpu", "model_kwargs": {"attn_implementation": "eager"}}
    model = sentence_transformers.SentenceTransformer(narrow_model, **options)
    texts = tool("workloads").queries(3)
    with FlopCounterMode(display=False) as counter:
        for text in texts:
            model[0].auto_model(**model.tokenizer([text], return_tensors="pt"))
    counted = tool("hardware").operations_per_text(narrow_model, texts)
    assert 3 * counted == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_generated_texts_equal_those_drawn_one_by_one(tool):
    workloads, random = tool("workloads"), np.random.default_rng(0)
    lengths = random.choice(workloads.LENGTHS["uniform"], 20)
    expected = [" ".join(random.choice(workloads._WORDS, length - 2)) for length in lengths]
    assert workloads.passages(20, "uniform", None) == expected


def test_a_mixture_is_a_unit_vector_in_the_cluster_of_its_text(tool, tmp_path):
    clusters = np.arange(160) % 4
    real = np.eye(8)[clusters] + np.random.default_rng(0).normal(0, 0.05, (160, 8))
    paths = [tmp_path / name for name in ("real.jsonl", "real.npy", "mixed.jsonl", "mixed.npy")]
    tool("workloads").write_corpus(paths[0], [f"cluster {index}" for index in clusters])
    np.save(paths[1], real.astype(np.float32))
    tool("mixtures").write(*paths[:2], 500, *paths[2:])
    mixed, rows = np.load(paths[3]).astype(float), tool("contenders").read_lines(paths[2])
    assert [row["contents"] for row in rows] == [f"cluster {index}" for index in mixed.argmax(1)]
    np.testing.assert_allclose(np.linalg.norm(mixed, axis=1), 1, atol=1e-3)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_each_devices_table_is_valid_and_has_every_kind_of_work(tool, on_gpu):
    rows = map(tool("bench")._parse_options, tool("speed_table").get_rows(on_gpu))
    works = {name.partition("-")[0] for row in rows for name in row.names}
    assert works >= {"train", "encode", "stopper", "search"}
    with pytest.raises(ValueError, match=r"has no part huge. There are: .*stella"):
        tool("speed_table").get_rows(on_gpu, ["base", "huge"])


@pytest.mark.parametrize(
    ("call", "timeout", "message"),
    [
        ((int, "one"), None, "ValueError: invalid literal"),
        ((os._exit, 3), None, "exited with status 3"),
        ((time.sleep, 60), 0.5, "timeout of 0.5 s"),
    ],
)
def test_a_child_that_raises_exits_or_hangs_is_an_error(tool, call, timeout, message):
    with pytest.raises(tool("processes").ChildError, match=message):
        tool("processes").run_in_child(*call, timeout=timeout)


def test_failed_peers_are_reported_and_the_fastest_other_is_named(tool, monkeypatch, capsys):
    vectors, cache_homes = np.eye(4), []
    rates = {"ours": 60, "default": 10, "merged": 30, "padded": 20, "compiled": 50}

    def measure(function, _contender, job):
        job.out.mkdir()
        if job.out.name == "ours":
            cache_homes.append(list(Path(os.environ["XDG_CACHE_HOME"]).iterdir()))
        if job.out.name not in rates:
            raise tool("processes").ChildError("CUDA out of memory")
        np.save(job.out / "vectors.npy", vectors[::-1] if job.out.name == "compiled" else vectors)
        return {"per_second": rates[job.out.name], "start_seconds": 1, "peak_host_gib": 1}

    workspace_class = tool("workspace").Workspace
    monkeypatch.setattr(workspace_class, "device", tool("hardware").Device("gpu", True, True, 1e9))
    monkeypatch.setattr(workspace_class, "run_torch", staticmethod(measure))
    monkeypatch.setattr(tool("processes"), "run_in_child", measure)
    monkeypatch.setattr(tool("hardware"), "operations_per_text", lambda *_: 1)
    names = "train-default train-merged train-padded train-unpadded train-compiled"
    monkeypatch.setattr(sys, "argv", f"bench.py {names} --json --model any --steps 3".split())
    with pytest.raises(SystemExit, match=r"(?s)unpadded .* out of memory.*compiled .* differ"):
        tool("bench").main()

    output = capsys.readouterr()
    results = json.loads(output.out)
    ratios = {result["name"]: result["ratio"] for result in results}
    assert ratios == {"train-default": 6, "train-merged": 2, "train-padded": 3}
    for result in results:
        assert result["fastest_peer"] == "train-merged"
        assert result["failed_peers"] == ["train-unpadded", "train-compiled"]
    assert "2.00x the fastest peer, train-merged" in output.err
    assert cache_homes == [[]]


@pytest.mark.slow
def test_the_benchmark_runs_and_both_sides_agree():
    names = "stopper-default train-default train-cached encode-default search-exact search-scann "
    names += "read-flashrag collect-lock-step"
    sizes = "--size tiny --steps 2 --batch-size 4 --passages 40 --rows 3000 --questions 3"
    results = json.loads(run("bench.py", f"{names} --json {sizes} --turns react"))
    assert [result["name"] for result in results] == names.split()
    assert all(0 < result["our_details"]["share_of_peak"] < 1 for result in results[:6])
    assert min(results[5][side]["recall"] for side in ("our_details", "peer_details")) > 0.9
    for ours in (result["our_details"] for result in results[:3]):
        assert ours["first_step_seconds"] < ours["seconds_to_first_step"]
        assert ours["seconds_after_last_step"] > 0


@pytest.mark.slow
def test_every_command_that_reads_trajectories_is_timed(tool):
    lines = run("trajectory_load.py", "--trajectories 1000").splitlines()
    assert {json.loads(line)["step"] for line in lines} == set(tool("trajectory_load").STEPS)
