"""Runs any head over any number of texts, in a bounded number of compiled shapes."""

import collections
import concurrent.futures
import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from criticr_jax.data.progress import Advance
from criticr_jax.models import shapes
from criticr_jax.models.heads import EmbeddingModel, PairScorer, SpanReader
from criticr_jax.models.packing import Stream, pack
from criticr_jax.models.runtime import compile_function
from criticr_jax.models.tokens import Tokens

# A CPU is fastest while a layer's activations stay in its cache.
CPU_TOKEN_BUDGETS = (64, 384, 2048)
ACCELERATOR_TOKEN_BUDGETS = (512, 16384)
# Without bands a budget is one compiled shape, so a third costs little.
TRITON_TOKEN_BUDGETS = (512, 4096, 16384)
# The queue must outlast the time for which a tokenizing thread holds the GIL.
_CALLS_IN_FLIGHT = 16


class Runner:
    """Holds the weights on one device. Threads may share it, and take turns."""

    def __init__(self, model: EmbeddingModel | PairScorer | SpanReader, device: int = 0) -> None:
        compute = model.encoder.compute
        self._is_banded = not compute.triton
        self._budgets: Sequence[int] = TRITON_TOKEN_BUDGETS
        if self._is_banded:
            on_cpu = compute.platform == "cpu"
            self._budgets = CPU_TOKEN_BUDGETS if on_cpu else ACCELERATOR_TOKEN_BUDGETS

        def transfer_weight(path: Any, weight: np.ndarray) -> jax.Array:
            name = jax.tree_util.keystr(path)
            if "layers" in name and "kernel" in name:
                weight = weight.astype(compute.dtype, copy=False)
            return jax.device_put(weight, jax.local_devices()[device])

        self._graph, state = nnx.split(model)
        leaves, structure = jax.tree.flatten_with_path(nnx.to_pure_dict(state))
        with concurrent.futures.ThreadPoolExecutor() as pool:
            device_weights = pool.map(transfer_weight, *zip(*leaves, strict=True))
        self._weights = jax.tree.unflatten(structure, device_weights)
        self._turn = threading.Lock()

    def __call__(self, tokens: Tokens, advance: Advance | None = None) -> np.ndarray:
        """One row for each text, in input order. Needs at least one text."""
        running: collections.deque[tuple[Any, np.ndarray]] = collections.deque()
        results: Any = None

        def fetch_oldest() -> None:
            nonlocal results
            output, texts = running.popleft()
            if results is None:
                results = np.empty((len(tokens.lengths), *output.shape[1:]), output.dtype)
            results[texts] = np.asarray(output)[: len(texts)]
            if advance:
                advance(len(texts))

        split = shapes.split_for_inference if self._is_banded else shapes.split_without_bands
        with self._turn:
            for texts, shape in split(tokens.lengths, self._budgets):
                output = _compiled_forward()(self._graph, self._weights, pack(tokens, texts, shape))
                output.copy_to_host_async()
                running.append((output, texts))
                while running and (len(running) > _CALLS_IN_FLIGHT or running[0][0].is_ready()):
                    fetch_oldest()
        while running:
            fetch_oldest()
        return results

    def warm_up(self, nothing: Tokens, longest: int) -> None:
        """Compiles every program for texts of up to that many tokens."""
        for shape in (
            shapes.inference_shapes(longest, self._budgets)
            if self._is_banded
            else map(shapes.create_unbanded_shape, self._budgets)
        ):
            _compiled_forward()(self._graph, self._weights, pack(nothing, np.arange(0), shape))


@functools.cache
def _compiled_forward() -> Any:
    def forward(graph: nnx.GraphDef, weights: Any, stream: Stream) -> jax.Array:
        return nnx.merge(graph, weights)(stream)

    return compile_function(forward, static_argnums=0)
