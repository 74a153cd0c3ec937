"""The loss and gradients of one batch, from our packed step and from a plain PyTorch oracle."""

import jax
import numpy as np
import torch
from flax import nnx

from criticr_jax.data.pairs import Pair
from criticr_jax.data.passages import Passage
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.runtime import compile_function, compiling_for
from criticr_jax.models.settings import ModelSettings
from criticr_jax.models.weights import StoredEncoder
from criticr_jax.training.batches import ordered_batches, pack_batches
from criticr_jax.training.contrastive import contrastive_objective
from criticr_jax.training.examples import index_pairs
from criticr_jax.training.mesh import Placement
from criticr_jax.training.settings import TrainingSettings


def to_pairs(rows):
    return [
        Pair(
            question=row["query"],
            query=row["query"],
            positive=Passage("", row["pos"][0]),
            negatives=tuple(Passage("", text) for text in row["neg"]),
        )
        for row in rows
    ]


def packed(embedder, pairs, schedule, *, devices=1, parts=1, chunk=10**6):
    placement = Placement.on(jax.devices()[:devices], parts)
    examples = index_pairs(list(enumerate(pairs)), embedder)
    return placement, pack_batches(
        examples, schedule, placement, chunk, embedder.model.encoder.compute
    )


def our_gradients(
    model,
    pairs,
    *,
    seed=None,
    size=None,
    precision="float32",
    kernels="auto",
    remat=False,
    **options,
):
    """Of the last batch of `size` pairs. Gradients come under PyTorch's tensor names."""
    embedder = Embedder(ModelSettings(model=model, precision=precision, kernels=kernels))
    schedule = ordered_batches(np.arange(len(pairs)), size or len(pairs))
    layout = {name: options.pop(name) for name in ("devices", "parts", "chunk") if name in options}
    placement, batches = packed(embedder, pairs, schedule, **layout)
    graph, state = nnx.split(embedder.model)
    settings = TrainingSettings(**{"temperature": 0.02} | options)
    objective = contrastive_objective(graph, settings, placement, remat=remat)

    def loss(weights, batch):
        return objective(weights, batch, None if seed is None else np.uint32(seed))["loss"]

    with compiling_for(placement.devices):
        value, gradients = compile_function(jax.value_and_grad(loss))(
            placement.place_weights(nnx.to_pure_dict(state)),
            placement.place_batch(batches[len(schedule) - 1]),
        )
    nnx.update(embedder.model, gradients)
    named = StoredEncoder(embedder.description.transformer).with_weights_of(embedder.model.encoder)
    return float(value), {name: g for name, g in named.items() if not name.startswith("pooler")}


def oracle_loss(
    reference, pairs, *, known=None, temperature=0.02, matryoshka=(None,), hard_negative_scale=1
):
    """The method's formula, one query at a time."""
    texts = [p.query for p in pairs] + [
        t.contents for p in pairs for t in (p.positive, *p.negatives)
    ]
    vectors = dict(
        zip(texts, reference(reference.preprocess(texts))["sentence_embedding"], strict=True)
    )
    losses = []
    for width in matryoshka:
        for pair in pairs:

            def score(passage, pair=pair, width=width):
                sides = vectors[pair.query][:width], vectors[passage.contents][:width]
                return torch.cosine_similarity(*sides, dim=0) / temperature

            right = {p.positive.contents for p in known or pairs if p.query == pair.query}
            logits = [score(pair.positive)]
            logits += [score(p.positive) for p in pairs if p.positive.contents not in right]
            logits += [
                hard_negative_scale * score(n) for n in pair.negatives if n.contents not in right
            ]
            losses.append(torch.logsumexp(torch.stack(logits), 0) - logits[0])
    return torch.stack(losses).mean()


def oracle_gradients(reference, pairs, **options):
    loss = oracle_loss(reference.eval(), pairs, **options)
    loss.backward()
    named = reference[0].auto_model.named_parameters()
    return loss.item(), {name: p.grad.numpy() for name, p in named if p.grad is not None}


def assert_same(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual[0], expected[0], rtol=tolerance)
    assert actual[1].keys() == expected[1].keys()
    largest = max(np.linalg.norm(gradient) for gradient in expected[1].values())
    # A key bias has no effect on attention, so its gradient is rounding alone.
    errors = {
        name: np.linalg.norm(actual[1][name] - g) / max(np.linalg.norm(g), 0.01 * largest)
        for name, g in expected[1].items()
    }
    assert all(error <= tolerance for error in errors.values()), sorted(
        zip(errors.values(), errors, strict=True)
    )[-4:]
