import functools
import re

import jax
import numpy as np
import pytest
from flax import nnx

from criticr_jax.models import splash
from criticr_jax.models.architectures import read_architecture
from criticr_jax.models.attention import attend
from criticr_jax.models.encoder import Encoder
from criticr_jax.models.encoder_config import weight_shapes
from criticr_jax.models.packing import StreamShape, pack
from criticr_jax.models.runtime import Compute
from criticr_jax.models.tokens import Tokens
from tests import tiny

CPU, TPU = Compute("cpu", False), Compute("tpu", True)


def make_stream(lengths, shape):
    lengths = np.array(lengths, np.int32)
    ids = np.ones(lengths.sum(), np.int32)
    tokens = Tokens(ids, lengths, np.cumsum(lengths) - lengths, np.zeros_like(lengths))
    return pack(tokens, np.arange(len(lengths)), shape)


def draw(tokens, heads, kv_heads, head_width, dtype=np.float32):
    random = np.random.default_rng(0)
    sizes = [(tokens, count * head_width) for count in (heads, kv_heads, kv_heads)]
    return [random.normal(size=size).astype(dtype) for size in sizes]


def output_and_gradients(function, inputs, used):
    """Only the first `used` tokens count, as only a text's tokens are pooled."""
    weights = np.random.default_rng(1).normal(size=(used, inputs[0].shape[1]))

    @jax.jit
    def run(inputs):
        output, pull_back = jax.vjp(lambda x: function(x)[:used].astype("float32"), inputs)
        return [output, *pull_back(weights.astype("float32"))[0]]

    return [np.asarray(part, np.float32) for part in run(inputs)]


@pytest.mark.parametrize(
    ("lengths", "shape", "heads", "causal", "dtype"),
    [
        # A text as long as the widest band needs the whole window.
        ([256, 256, 1], StreamShape.from_bands(600, ((4, 256),)), (2, 2, 64), False, "bfloat16"),
        (
            [129, 128, 128, 7],
            StreamShape.from_bands(600, ((1, 144), (4, 128))),
            (4, 2, 32),
            True,
            "float32",
        ),
        ([40, 30, 2], StreamShape.from_bands(100, ((4, 48),)), (2, 1, 128), True, "bfloat16"),
        ([515, 510, 90], StreamShape.from_bands(1600, ((3, 515),)), (1, 1, 32), False, "float32"),
    ],
    ids=range(4),
)
def test_splash_equals_plain_attention(monkeypatch, lengths, shape, heads, causal, dtype):
    interpreted = functools.partial(splash.splash_attention, interpret=True)
    monkeypatch.setattr(splash, "splash_attention", interpreted)
    stream, inputs = make_stream(lengths, shape), draw(shape.tokens, *heads, dtype)
    actual, expected = (
        output_and_gradients(
            lambda x, compute=compute: attend(x, stream, heads[2], compute, causal=causal),
            inputs,
            sum(lengths),
        )
        for compute in (TPU, CPU)
    )
    for ours, plain in zip(actual, expected, strict=True):
        tolerance = 1e-5 if dtype == "float32" else 0.02
        np.testing.assert_allclose(ours, plain, atol=tolerance * abs(plain).max(), equal_nan=False)


def test_splash_visits_only_nearby_blocks_and_keeps_float32_exact():
    stream = make_stream([200] * 4, StreamShape.from_bands(8192, ((4, 208),)))
    gradient = jax.grad(lambda x: attend(x, stream, 64, Compute("tpu", False), causal=False).sum())
    program = str(jax.make_jaxpr(gradient)(draw(8192, 2, 2, 64)))
    grids = [sorted(map(int, grid.split(","))) for grid in re.findall(r"grid=\((.*?)\)", program)]
    assert grids == [[2, 3, 32]] * 3
    assert program.count("dot_general") == program.count("precision=(Precision.HIGHEST") > 0


@pytest.mark.parametrize(
    ("config", "bfloat16", "remat"),
    [
        (tiny.STELLA_CONFIG, True, False),
        (tiny.STELLA_CONFIG | {"num_attention_heads": 32}, True, True),
        (tiny.QWEN3_CONFIG, True, True),
        (tiny.QWEN3_CONFIG, False, False),
    ],
    ids=range(4),
)
def test_a_full_size_encoders_gradient_lowers_for_a_tpu(tmp_path, config, bfloat16, remat):
    tiny.write_json(tmp_path / "config.json", config)
    _, config = read_architecture(tmp_path)
    weights = {n: jax.ShapeDtypeStruct(s, "float32") for n, s in weight_shapes(config).items()}
    graph, state = nnx.split(Encoder(config, weights, Compute("tpu", bfloat16)))

    def loss(weights, stream):
        return nnx.merge(graph, weights)(stream, np.uint32(0), remat=remat).astype("float32").sum()

    stream = make_stream([500, 20], StreamShape.from_bands(2000, ((3, 512), (8, 32))))
    lower = jax.export.export(jax.jit(jax.grad(loss)), platforms=["tpu"])
    program = lower(nnx.to_pure_dict(state), stream).mlir_module()
    # One forward kernel and two backward ones. Only remat may run the forward one again.
    assert program.count("@tpu_custom_call") == 3 + remat


@pytest.mark.parametrize("causal", [False, True])
def test_a_wide_band_equals_attention_over_each_text_alone(causal):
    lengths = [1090, 300]
    stream, inputs = (
        make_stream(lengths, StreamShape.from_bands(1400, ((3, 1104),))),
        draw(1400, 4, 2, 8),
    )

    def each_alone(inputs):
        outputs = [
            jax.nn.dot_product_attention(
                *(part[span].reshape(length, -1, 8) for part in inputs), is_causal=causal
            ).reshape(length, -1)
            for span, length in zip((slice(1090), slice(1090, 1390)), lengths, strict=True)
        ]
        return jax.numpy.concatenate(outputs)

    actual = output_and_gradients(lambda x: attend(x, stream, 8, CPU, causal=causal), inputs, 1390)
    for ours, expected in zip(actual, output_and_gradients(each_alone, inputs, 1390), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)


def test_a_long_texts_gradient_never_holds_all_its_scores():
    stream = make_stream([16384], StreamShape.from_bands(16384, ((1, 16384),)))
    gradient = jax.jit(jax.grad(lambda x, s: attend(x, s, 8, CPU, causal=True).sum()))
    memory = gradient.lower(draw(16384, 1, 1, 8), stream).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 16384**2 / 10
