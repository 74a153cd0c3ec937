import dataclasses

import pytest

import criticr_jax
from criticr_jax import CriticrError
from criticr_jax.models.encoder_config import BERT_BASE
from criticr_jax.models.machine import GIB, Machine, find_machine
from criticr_jax.training import embedder_training
from criticr_jax.training.layout import StepSize
from criticr_jax.training.settings import MemorySettings
from tests import tiny
from tests.training.test_programs import stella
from tests.training.test_train import SETTINGS, use_devices  # noqa: F401


def on_gpus(encoder, queries, devices=1, gib=60, longest=512):
    machine = Machine(
        platform="gpu", hosts=1, devices_per_host=devices, device_memory=gib * GIB, host_memory=0
    )
    sizes = {"queries": queries, "tokens": 250 * queries, "longest": longest}
    return StepSize(encoder=encoder, machine=machine, bfloat16=True, **sizes)


@pytest.mark.parametrize(
    ("work", "settings", "parts", "chunked", "remat"),
    [
        ({"queries": 64}, {}, 1, False, False),
        ({"queries": 512}, {}, 1, False, True),
        ({"queries": 8192}, {}, 1, True, False),
        ({"queries": 128, "devices": 8}, {}, 1, False, False),
        ({"queries": 128, "devices": 24, "gib": 12}, {}, 8, False, False),
        ({"queries": 8192, "gib": 16, "longest": 8192}, {}, 1, True, True),
        ({"queries": 512}, {"remat": False}, 1, True, False),
        ({"queries": 512}, {"tokens_per_chunk": 4096}, 1, True, False),
        ({"queries": 128, "devices": 8}, {"sharding": "full"}, 8, False, False),
    ],
)
def test_a_batch_size_is_enough_to_choose_a_layout(tmp_path, work, settings, parts, chunked, remat):
    size = on_gpus(stella(tmp_path), **work)
    layout = next(size.layouts(MemorySettings(**settings)))
    assert (layout.parts, layout.remat) == (parts, remat)
    assert (layout.tokens_per_chunk < size.tokens / size.machine.devices) == chunked
    assert size.device_memory(layout) < size.machine.device_memory


@pytest.mark.parametrize("gib", [60, 130])
def test_a_large_batch_takes_no_more_memory_on_a_larger_gpu(gib):
    size = dataclasses.replace(on_gpus(BERT_BASE, 4096, gib=gib), triton=True)
    layout = next(size.layouts(MemorySettings()))
    assert (layout.tokens_per_chunk, layout.remat) == (32_768, False)
    assert next(size.layouts(MemorySettings(tokens_per_chunk=10**5))).tokens_per_chunk == 10**5


@pytest.mark.parametrize(
    ("queries", "bfloat16", "gib", "chunk"),
    [(32, False, 60, 8000), (32, True, 60, 2048), (64, False, 60, 2048), (32, False, 16, 2048)],
)
def test_a_cpu_takes_a_small_float32_step_whole(tmp_path, queries, bfloat16, gib, chunk):
    size = on_gpus(stella(tmp_path), queries, gib=gib)
    machine = dataclasses.replace(size.machine, platform="cpu")
    size = dataclasses.replace(size, machine=machine, bfloat16=bfloat16)
    assert next(size.layouts(MemorySettings())).tokens_per_chunk == chunk


def test_a_step_that_compiles_too_large_is_made_smaller_or_refused(
    model,
    tmp_path,
    monkeypatch,
    use_devices,  # noqa: F811
):
    pairs = tiny.write_lines(tmp_path / "pairs.jsonl", tiny.pair_rows(32))

    def train(name, memory, **changes):
        machine = dataclasses.replace(find_machine(), device_memory=memory)
        monkeypatch.setattr(embedder_training, "find_machine", lambda _: machine)
        settings = SETTINGS | {"epochs": 1, "batch_size": 32} | changes
        return criticr_jax.train(model=model, pairs=pairs, out=tmp_path / name, **settings)

    # An estimate that is far too hopeful.
    estimate = StepSize._token_bytes
    monkeypatch.setattr(StepSize, "_token_bytes", lambda *given: estimate(*given) / 4)
    roomy = train("roomy", GIB)
    tight = train("tight", roomy["device_memory"] - 1, remat=False)
    assert tight["layout"]["tokens_per_chunk"] < roomy["layout"]["tokens_per_chunk"]
    assert tight["device_memory"] < roomy["device_memory"]
    with pytest.raises(CriticrError, match=r"does not fit.*--max-length"):
        train("none", 1000)
