"""Fits a training step into a device: what to shard, to recompute, and to encode at once."""

import dataclasses
import math
from collections.abc import Iterator

from criticr_jax.models.encoder import EncoderConfig
from criticr_jax.models.machine import Machine
from criticr_jax.training.settings import MemorySettings

# A CPU is fastest while a layer's activations stay in its cache.
_CPU_TOKENS_PER_CHUNK = 2048
# In float32 a second forward pass costs it more than the cache saves, but memory grows.
_CPU_FLOAT32_WHOLE_STEP = 12_288
# A GPU gains little from a larger chunk than this, which would take more memory.
_GPU_TOKENS_PER_CHUNK = 32_768
# Thinner slices than these give fill a TPU's tiles badly, and save next to nothing.
_MOST_PARTS = 64
# The estimate is tried against ever less of the memory, until the compiled step fits.
_SHARES_OF_MEMORY = (0.85, 0.6, 0.4, 0.25, 0.0)
# Attention's bands hold this many cells for each token.
_BAND_CELLS = 1.3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    parts: int
    """How many devices share one copy of the weights and of the optimiser's state."""
    tokens_per_chunk: int
    remat: bool

    def __str__(self) -> str:
        weights = f"split {self.parts} ways" if self.parts > 1 else "whole on each device"
        layers = "recomputed" if self.remat else "stored"
        return (
            f"Weights are {weights}, activations are {layers}, and a device encodes about "
            f"{self.tokens_per_chunk} tokens at once."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepSize:
    encoder: EncoderConfig
    machine: Machine
    bfloat16: bool
    triton: bool = False
    queries: int
    tokens: int
    """In the largest batch, over all devices."""
    longest: int

    def layouts(self, settings: MemorySettings) -> Iterator[Layout]:
        """The fastest that should fit, then ever more frugal ones. The user's settings hold."""
        limits = (share * self.machine.device_memory for share in _SHARES_OF_MEMORY)
        return iter(dict.fromkeys(self._choose(settings, limit) for limit in limits))

    def device_memory(self, layout: Layout) -> int:
        """An estimate of one device's peak, in bytes."""
        chunk = min(layout.tokens_per_chunk, self._tokens_per_device)
        fixed = self._fixed_bytes(layout.parts, chunked=chunk < self._tokens_per_device)
        return int(fixed + chunk * self._token_bytes(layout.parts, layout.remat))

    @property
    def _tokens_per_device(self) -> int:
        devices = self.machine.devices
        # Whole texts are dealt out, so one device can have a text more than the mean.
        return self.tokens if devices == 1 else self.tokens // devices + self.longest

    def _choose(self, settings: MemorySettings, limit: float) -> Layout:
        crowded = self._fixed_bytes(1, chunked=False) > 0.4 * limit
        shards = settings.sharding == "full" or (settings.sharding == "auto" and crowded)
        parts = math.gcd(self.machine.devices, self.encoder.width) if shards else 1
        parts = max(n for n in range(1, _MOST_PARTS + 1) if parts % n == 0)

        def fits(chunk: int, remat: bool) -> bool:
            layout = Layout(parts=parts, tokens_per_chunk=chunk, remat=remat)
            return self.device_memory(layout) <= limit

        is_small = self._tokens_per_device <= _CPU_FLOAT32_WHOLE_STEP and fits(self.tokens, False)
        in_chunks = self.machine.platform == "cpu" and (self.bfloat16 or not is_small)
        wanted = settings.tokens_per_chunk or (_CPU_TOKENS_PER_CHUNK if in_chunks else self.tokens)
        wanted = max(self.longest, min(wanted, self._tokens_per_device))
        least = wanted if settings.tokens_per_chunk else self.longest
        remat = settings.remat
        if remat is None:
            # Either costs one more forward pass, but chunks pass over the weights many times.
            remat = not fits(wanted, False) and (fits(wanted, True) or not fits(least, False))
        if not fits(wanted, remat):
            room = limit - self._fixed_bytes(parts, chunked=True)
            wanted = max(least, int(room / self._token_bytes(parts, remat)))
        layout = Layout(parts=parts, tokens_per_chunk=wanted, remat=remat)
        runs_twice = remat or wanted < self._tokens_per_device
        if (
            runs_twice
            and self._unrolls(parts)
            and not (settings.remat or settings.tokens_per_chunk)
        ):
            # Either layout runs the forward pass twice, so the smaller one is no slower.
            chunk = max(self.longest, _GPU_TOKENS_PER_CHUNK)
            capped = Layout(parts=parts, tokens_per_chunk=chunk, remat=False)
            return min(layout, capped, key=self.device_memory)
        return layout

    def _fixed_bytes(self, parts: int, *, chunked: bool) -> float:
        """Weights, gradients and Adam's two moments, and the loss's matrix of scores."""
        encoder = self.encoder
        table = 4 * encoder.vocabulary * encoder.width
        # Chunks add their gradients to a running sum.
        copies = 4 + chunked + 0.5 * (self.bfloat16 and self._unrolls(parts))
        joined = 2 * (table + (4 * encoder.parameters - table) / encoder.layers) * (parts > 1)
        scores = 13 * self.queries**2 / self.machine.devices
        vectors = 4 * 4 * 3 * self.queries * encoder.width
        return copies * 4 * encoder.parameters / parts + joined + scores + vectors

    def _token_bytes(self, parts: int, remat: bool) -> float:
        """What all layers store for the backward pass, and one layer's working set."""
        encoder, platform = self.encoder, self.machine.platform
        width, mixed = encoder.width, encoder.heads * encoder.head_width
        projected = mixed + 2 * encoder.kv_heads * encoder.head_width
        hidden = encoder.mlp_width * (1 + encoder.gated)
        size = 2 if self.bfloat16 and platform != "cpu" else 4
        attention = projected if self.triton else _BAND_CELLS * (projected + mixed)
        layer = size * (attention + mixed + 4 * width)
        layer += size * (hidden + encoder.mlp_width)
        if platform == "cpu" or (platform == "gpu" and not self.bfloat16):
            # Unfused attention holds each head's weights.
            layer += 4 * _BAND_CELLS * encoder.heads * min(self.longest, 1024)
        if remat:
            stored: float = size * width
        else:
            kept = size * (projected + mixed + hidden + 3 * width)
            # The MLP kernel keeps its activation beside the derivatives.
            kept += size * encoder.mlp_width * self.triton
            stored = layer if self._unrolls(parts) else kept
        return encoder.layers * stored + 2 * layer

    def _unrolls(self, parts: int) -> bool:
        return self.machine.platform == "gpu" and parts == 1
