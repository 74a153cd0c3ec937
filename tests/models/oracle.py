"""Compares an embedder's vectors and gradients with sentence-transformers'."""

import jax
import numpy as np
import torch
from flax import nnx

from criticr_jax.models.embedder import Embedder
from criticr_jax.models.packing import StreamShape, pack
from criticr_jax.models.runtime import compile_function
from criticr_jax.models.saving import save_embedder
from criticr_jax.models.settings import ModelSettings
from tests import tiny


def load(folder, precision="float32", **settings):
    return Embedder(ModelSettings(model=folder, precision=precision, **settings))


def vectors(folder, texts, prompt=""):
    return tiny.reference(folder).encode(texts, prompt=prompt, normalize_embeddings=True)


def gradient_error(embedder, scratch, *, remat=False):
    """The worst tensor's relative error, on a stream with padding and unused rows.

    Leaves the gradients in place of the embedder's weights.
    """
    texts = [*tiny.texts(4, longest=70), *tiny.texts(3, longest=3, seed=1), ""]
    tokens = embedder.tokenize(texts, "passage")
    order = np.argsort(-tokens.lengths)
    stream = pack(tokens, order, StreamShape.from_bands(448, ((4, 96), (6, 16))))
    targets = np.random.default_rng(0).normal(size=(len(texts), embedder.dimensions))
    graph, state = nnx.split(embedder.model)

    def loss(weights, stream):
        rows = nnx.merge(graph, weights)(stream, remat=remat)
        return (rows[: len(texts)] * targets[order]).sum()

    nnx.update(embedder.model, compile_function(jax.grad(loss))(nnx.to_pure_dict(state), stream))
    # Saved as a model, the gradients get PyTorch's names from PyTorch's own loader.
    save_embedder(embedder, scratch)
    actual = dict(tiny.reference(scratch).named_parameters())

    reference = tiny.reference(embedder.folder).eval()
    rows = reference(reference.preprocess(texts))["sentence_embedding"]
    (torch.nn.functional.normalize(rows) * torch.tensor(targets)).sum().backward()
    expected = {name: p.grad for name, p in reference.named_parameters() if p.grad is not None}
    # A key bias has little or no effect on attention, so its gradient is mostly rounding.
    floor = 0.01 * max(gradient.norm() for gradient in expected.values())
    errors = [(actual[name] - g).norm() / max(g.norm(), floor) for name, g in expected.items()]
    return torch.stack(errors).max().item()
