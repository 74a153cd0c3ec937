"""The ways that a plain PyTorch loop runs a mean-pooled encoder on a GPU."""

import itertools
from typing import NamedTuple

import torch
import transformers
import unpadding
from torch.nn.functional import normalize


class PackedBatch(NamedTuple):
    """Texts concatenated with no padding."""

    token_ids: torch.Tensor  # int64 [tokens]
    positions: torch.Tensor  # int64 [tokens]
    text_indices: torch.Tensor  # int64 [tokens]
    offsets: torch.Tensor  # int32 [texts + 1]
    longest_text: torch.Tensor
    """[max_length, 0]. torch.compile can treat a size as dynamic, but specializes on an int."""


class Padded:
    """One padded pass for each column of texts."""

    def __init__(self, model) -> None:
        self.encoder, self.tokenizer = model[0].auto_model, model.tokenizer
        self.limit = {"truncation": True, "max_length": model.max_seq_length}

    def prepare(self, columns: list[list[str]]):
        """Tokenizes a batch, and moves it to the device."""
        options = {"padding": True, "return_tensors": "pt", **self.limit}
        return [self.tokenizer(texts, **options).to(self.encoder.device) for texts in columns]

    def __call__(self, batch) -> torch.Tensor:
        """Returns unit vectors, [texts, hidden_size], column after column."""
        sums = [
            (self.encoder(**column).last_hidden_state * column.attention_mask[..., None]).sum(1)
            for column in batch
        ]
        return normalize(torch.cat(sums))

    def compile(self) -> None:
        """Compiles the later calls, in the subclasses that do so."""


class Unpadded(Padded):
    """All of a batch's texts in one unpadded pass, with variable-length flash attention."""

    def __init__(self, model) -> None:
        super().__init__(model)
        unpadding.set_varlen_attention(self.encoder)

    def prepare(self, columns: list[list[str]]) -> PackedBatch:
        """Tokenizes a batch, and moves it to the device."""
        texts = self.tokenizer(list(itertools.chain(*columns)), **self.limit).input_ids
        lengths = torch.tensor([len(ids) for ids in texts])
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        text_indices = torch.repeat_interleave(lengths)
        token_ids = torch.tensor(list(itertools.chain(*texts)))
        positions = torch.arange(len(token_ids)) - offsets[text_indices]
        parts = token_ids, positions, text_indices, offsets.int(), torch.empty(lengths.max(), 0)
        return PackedBatch(*(part.to(self.encoder.device) for part in parts))

    def __call__(self, batch: PackedBatch) -> torch.Tensor:
        """Returns unit vectors, [texts, hidden_size], column after column."""
        return self._embed(batch)

    def _embed(self, batch: PackedBatch) -> torch.Tensor:
        states = self.encoder(
            input_ids=batch.token_ids[None],
            position_ids=batch.positions[None],
            token_type_ids=torch.zeros_like(batch.token_ids)[None],
            cu_seq_lens_q=batch.offsets,
            max_length_q=batch.longest_text.shape[0],
        ).last_hidden_state.squeeze(0)
        totals = states.new_zeros(batch.offsets.shape[0] - 1, states.shape[1])
        return normalize(totals.index_add(0, batch.text_indices, states))


class UnpaddedByColumn(Unpadded):
    """An unpadded pass for each column, as a trainer that encodes its columns apart makes."""

    def prepare(self, columns: list[list[str]]) -> list[PackedBatch]:
        """Tokenizes each column, and moves it to the device."""
        return [Unpadded.prepare(self, [texts]) for texts in columns]

    def __call__(self, batch: list[PackedBatch]) -> torch.Tensor:
        """Returns unit vectors, [texts, hidden_size], column after column."""
        return torch.cat([self._embed(column) for column in batch])


class Compiled(Unpadded):
    """The unpadded pass as one graph, from token ids to vectors, with a dynamic token count."""

    def prepare(self, columns: list[list[str]]) -> PackedBatch:
        """Also marks the token count and the longest text as dynamic. Other sizes are static."""
        batch = super().prepare(columns)
        for part in (batch.token_ids, batch.positions, batch.text_indices, batch.longest_text):
            torch._dynamo.maybe_mark_dynamic(part, 0)
        return batch

    def compile(self, **options) -> None:
        """Compiles the later calls. A graph break is an error."""
        self._embed = torch.compile(self._embed, fullgraph=True, **options)


class CompiledByLayer(Unpadded):
    """One graph that all layers share: much faster to compile, with no fusion between layers."""

    def compile(self, **options) -> None:
        """Compiles the later calls. A graph break is an error."""
        for module in self.encoder.modules():
            if isinstance(module, transformers.GradientCheckpointingLayer):
                module.compile(fullgraph=True, dynamic=True, **options)
