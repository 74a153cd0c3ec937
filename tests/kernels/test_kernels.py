"""Each kernel's values and gradients, against plain JAX in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from criticr_jax.models.dropout import Dropout
from criticr_jax.models.kernels import norm
from criticr_jax.models.kernels.attention import AttentionConfig, apply_attention
from criticr_jax.models.kernels.mlp import MlpConfig, apply_mlp
from criticr_jax.models.kernels.norm import NormConfig, add_and_normalize
from criticr_jax.models.kernels.pooling import sum_by_text
from criticr_jax.models.layers import ACTIVATIONS
from criticr_jax.models.packing import StreamShape, pack
from criticr_jax.models.positions import Rotation
from criticr_jax.models.runtime import compile_function
from criticr_jax.models.tokens import Tokens
from tests.kernels.interpreter import use_interpreter

TOLERANCES = {"float32": 2e-5, "bfloat16": 0.015}


def draw_lengths(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, random.choice([8, 40, 100]), size=4).tolist()
    return lengths, sum(lengths) + int(random.integers(20))


STREAMS = {
    "one-token": ([1], 1),
    "all-padding": ([], 70),
    "block-boundaries": ([64, 1, 63, 65, 0, 31], 256),
    "no-padding": ([129, 63], 192),
    **{f"seed-{seed}": draw_lengths(seed) for seed in range(4)},
}


def create_stream(lengths, token_count):
    lengths = np.array(lengths, np.int32)
    ids = np.ones(lengths.sum(), np.int32)
    tokens = Tokens(ids, lengths, np.cumsum(lengths) - lengths, np.zeros_like(lengths))
    return pack(tokens, np.arange(len(lengths)), StreamShape(token_count, len(lengths) + 1))


def draw_normal(*shape, dtype="float32", scale=1.0):
    random = np.random.default_rng([*shape, draw_normal.calls])
    draw_normal.calls += 1
    return jnp.asarray((scale * random.normal(size=shape)).astype(jnp.dtype(dtype)))


@pytest.fixture(autouse=True)
def restart_random_numbers():
    draw_normal.calls = 0


def draw_dropout(rate, token_count):
    keys = np.random.default_rng(0).integers(2**32, size=token_count, dtype=np.uint32)
    return Dropout(rate, jnp.asarray(keys)) if rate else Dropout()


def assert_equal_results(kernel, reference, inputs, dtype):
    """Compares the outputs of inference and of training, and the gradient of every input."""

    def widen(tree):
        return jax.tree.map(lambda leaf: leaf.astype("float32"), tree)

    def differentiate(function, inputs, cotangents):
        outputs, pull_back = jax.vjp(lambda inputs: widen(function(*inputs)), inputs)
        return widen((function(*inputs), outputs, pull_back(cotangents)))

    def run_both(inputs, cotangents):
        with jax.default_matmul_precision("highest"):
            expected = differentiate(reference, widen(inputs), cotangents)
        return differentiate(kernel, inputs, cotangents), expected

    shapes = jax.eval_shape(reference, *widen(inputs))
    cotangents = jax.tree.map(lambda output: draw_normal(*output.shape), shapes)
    actual, expected = jax.device_get(
        compile_function(run_both, autotune=False)(inputs, cotangents)
    )
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, actual_leaf), expected_leaf in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        limit = TOLERANCES[dtype] * np.linalg.norm(expected_leaf)
        assert np.linalg.norm(actual_leaf - expected_leaf) <= limit, jax.tree_util.keystr(path)


def check_attention(config, lengths, token_count, dtype, *, rope=False, has_bias=True):
    heads, kv_heads, head_dim = config.heads, config.kv_heads, config.head_dim
    width = (heads + 2 * kv_heads) * head_dim
    # Each padding token is a text of its own.
    texts = np.repeat(*np.array([*enumerate([*lengths, *[1] * (token_count - sum(lengths))])]).T)
    distance = np.subtract.outer(np.arange(token_count), np.arange(token_count))
    visible = (texts[:, None] == texts) & (distance >= 0 if config.causal else True)
    visible &= abs(distance) <= (token_count if config.window is None else config.window)
    angles = draw_normal(token_count, 1, head_dim // 2)
    rotation = Rotation(jnp.cos(angles), jnp.sin(angles)) if rope else None

    def rotate_as_complex(part):
        turned = jax.lax.complex(*jnp.split(part, 2, -1)) * jnp.exp(1j * angles)
        return jnp.concatenate([turned.real, turned.imag], -1) if rope else part

    def reference(projected, bias):
        parts = (projected + (bias if has_bias else 0)).reshape(token_count, -1, head_dim)
        query, key, value = jnp.split(parts, [heads, heads + kv_heads], axis=1)
        key, value = (
            jnp.repeat(part, heads // kv_heads, 1) for part in (rotate_as_complex(key), value)
        )
        scores = jnp.einsum("qhd,khd->hqk", rotate_as_complex(query), key) / head_dim**0.5
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        return jnp.einsum("hqk,khd->qhd", weights, value).reshape(token_count, -1)

    def kernel(projected, bias):
        ranges = create_stream(lengths, token_count).find_text_ranges()
        return apply_attention(config, projected, bias, rotation, *ranges)

    bias = draw_normal(width, scale=0.3) if has_bias else None
    assert_equal_results(
        kernel, reference, (draw_normal(token_count, width, dtype=dtype), bias), dtype
    )


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("causal", [False, True])
def test_attention_stays_within_each_text(stream, causal, dtype):
    config = AttentionConfig(heads=2, kv_heads=2 - causal, head_dim=64, causal=causal)
    check_attention(config, *STREAMS[stream], dtype, rope=causal)


@pytest.mark.parametrize(
    ("head_dim", "heads", "kv_heads", "causal", "window", "rope"),
    [
        (8, 4, 4, False, None, True),
        (32, 6, 2, False, 5, False),
        (32, 1, 1, False, 0, False),
        (64, 2, 1, True, 70, False),
        (80, 2, 2, False, None, True),
        (96, 2, 1, False, 64, False),
        (128, 4, 2, True, None, True),
        (256, 3, 1, False, 40, True),
    ],
)
def test_attention_covers_head_sizes_groups_and_windows(
    head_dim, heads, kv_heads, causal, window, rope, dtype
):
    config = AttentionConfig(
        heads=heads, kv_heads=kv_heads, head_dim=head_dim, causal=causal, window=window
    )
    check_attention(config, [7, 140, 1], 150, dtype, rope=rope, has_bias=not causal)


@pytest.mark.parametrize(
    ("token_count", "width", "rate", "rms", "pre_norm", "adds"),
    [
        (1, 768, 0.1, False, False, True),
        (37, 384, 0.5, False, False, True),
        (64, 32, 0.0, False, False, True),
        (33, 1024, 0.0, True, True, False),
        (21, 1152, 0.1, True, True, True),
        (9, 4096, 0.0, False, True, True),
    ],
)
def test_norm_adds_bias_dropout_and_residual(
    token_count, width, rate, rms, pre_norm, adds, dtype, monkeypatch
):
    # So that each program of the backward pass loops, as it does on a long stream.
    monkeypatch.setitem(norm.BACKWARD_BLOCKS, "program_count", 3)
    config = NormConfig(epsilon=0.01, dropout_rate=rate, returns_sum=pre_norm)
    dropout = draw_dropout(rate, token_count)

    def reference(update, bias, residual, scale, shift):
        sums = residual + dropout(update + bias) if adds else update
        centered = sums if rms else sums - sums.mean(-1, keepdims=True)
        standard = centered / jnp.sqrt((centered**2).mean(-1, keepdims=True) + 0.01)
        return sums if pre_norm else None, standard * scale + (0 if rms else shift)

    def kernel(update, bias, *others):
        return add_and_normalize(config, update, bias, dropout.keys, *others)

    update, residual = (draw_normal(token_count, width, dtype=dtype) for _ in range(2))
    bias, scale, shift = (1 + draw_normal(width) for _ in range(3))
    inputs = update, *((bias, residual) if adds else (None, None)), scale, None if rms else shift
    assert_equal_results(kernel, reference, inputs, dtype)


def check_mlp(config, token_count, width, mlp_width, dtype, has_bias=True):
    dropout = draw_dropout(config.dropout_rate, token_count)
    product_width = mlp_width * (1 + config.gated)

    def reference(states, up, bias, down):
        product, activate = states @ up + (bias if has_bias else 0), ACTIVATIONS[config.activation]
        if config.gated:
            return dropout(product[:, :mlp_width] * activate(product[:, mlp_width:])) @ down
        return dropout(activate(product)) @ down

    def kernel(states, up, bias, down):
        return apply_mlp(config, states, up, bias, dropout.keys, down)

    inputs = (
        draw_normal(token_count, width, dtype=dtype),
        draw_normal(width, product_width, dtype=dtype, scale=2 * width**-0.5),
        draw_normal(product_width) if has_bias else None,
        draw_normal(mlp_width, width, dtype=dtype),
    )
    assert_equal_results(kernel, reference, inputs, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_mlp_has_every_activation(activation, gated, dtype):
    config = MlpConfig(activation=activation, gated=gated, dropout_rate=0.1 * gated)
    check_mlp(config, 130, 80, 136, dtype, has_bias=not gated)


@pytest.mark.parametrize(("token_count", "mlp_width"), [(1, 48), (128, 256), (1200, 264)])
def test_mlp_covers_every_tile(token_count, mlp_width, dtype):
    check_mlp(
        MlpConfig(activation="gelu", gated=token_count == 128), token_count, 128, mlp_width, dtype
    )


def test_mlp_makes_its_own_descriptors_before_hopper(monkeypatch):
    use_interpreter(monkeypatch, compute_capability=8.0)
    check_mlp(MlpConfig(activation="silu", gated=True), 130, 80, 136, "float32")


@pytest.mark.parametrize("stream", STREAMS)
def test_pooling_sums_each_text(stream, dtype):
    lengths, token_count = STREAMS[stream]
    weights, ends = draw_normal(token_count), np.cumsum([*lengths, 0], dtype=int)

    def reference(states):
        spans = map(slice, ends - [*lengths, 0], ends)
        return jnp.stack([(states[span] * weights[span, None]).sum(0) for span in spans])

    def kernel(states):
        return sum_by_text(states, weights, create_stream(lengths, token_count))

    assert_equal_results(kernel, reference, [draw_normal(token_count, 264, dtype=dtype)], dtype)
