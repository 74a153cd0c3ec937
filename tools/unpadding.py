"""Runs sentence-transformers' unpadded forward pass on PyTorch's own flash attention kernel.

sentence-transformers concatenates a batch's texts, in place of padding them, when the model's
attention is from the flash-attn package or a hub kernel. PyTorch has the same FlashAttention-2
kernel, as `varlen_attn`, so the benchmarks need neither.
"""

import itertools
import sys
import unittest.mock
from collections.abc import Iterable

import torch
import transformers
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Dense, Transformer, transformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Pooling
from torch.nn.attention import varlen

# With "flash" in the name, transformers would look for a package or a hub kernel.
_IMPLEMENTATION = "torch_varlen"


def compute_attention(
    _layer: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, head_dim], as are key and value
    key: torch.Tensor,
    value: torch.Tensor,
    _mask: None,
    *,
    scaling: float | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,  # int32 [texts + 1]
    max_length_q: int | None = None,
    **_options,
) -> tuple[torch.Tensor, None]:  # [1, tokens, heads, head_dim]
    """Attends within each text of a concatenated batch, as a transformers attention function."""
    if query.shape[0] != 1:
        raise ValueError(f"Expected one unpadded row of tokens, got {query.shape[0]} rows.")
    # Under autocast, rotary embeddings leave the query and key in float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    if cu_seq_lens_q is None:
        # sentence-transformers gives no offsets for a batch of one text.
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=scaling)
        return output.transpose(1, 2), None
    parts = [part.squeeze(0).transpose(0, 1).contiguous() for part in (query, key, value)]
    offsets, max_length = cu_seq_lens_q, max_length_q
    output = varlen.varlen_attn(*parts, offsets, offsets, max_length, max_length, scale=scaling)
    return output[None], None


def set_varlen_attention(encoder: transformers.PreTrainedModel) -> None:
    """Switches `encoder` to `compute_attention`, or raises `NotImplementedError`."""
    name = type(encoder).__name__
    if not encoder.is_backend_compatible():
        raise NotImplementedError(f"{name} does not use transformers' attention interface")
    if any(
        getattr(module, "is_causal", False) or getattr(module, "sliding_window", None)
        for module in encoder.modules()
    ):
        raise NotImplementedError(f"{name} has causal or sliding-window attention")
    transformers.AttentionInterface.register(_IMPLEMENTATION, compute_attention)
    encoder.set_attn_implementation(_IMPLEMENTATION)


def enable_unpadding(model: torch.nn.Module) -> bool:
    """Switches a sentence-transformers model to unpadded inputs, or says on stderr why not."""
    module = model[0]
    encoder, previous = module.auto_model, module.config._attn_implementation
    try:
        set_varlen_attention(encoder)
        # The setter runs all the library's checks. Only those for the package are answered here.
        functions = (None, varlen.varlen_attn), None
        patch = unittest.mock.patch.object
        with (
            patch(transformer, "is_flash_attention_requested", return_value=True),
            patch(transformer, "lazy_import_flash_attention", return_value=functions),
        ):
            module.unpad_inputs = True
        if not is_unpadded(model):
            raise NotImplementedError(
                f"sentence-transformers cannot unpad {module.transformer_task}"
            )
    except NotImplementedError as error:
        encoder.set_attn_implementation(previous)
        print(f"The peer runs padded: {error}.", file=sys.stderr)
    return is_unpadded(model)


def is_unpadded(model: torch.nn.Module) -> bool:
    """Returns whether a sentence-transformers model concatenates its inputs."""
    return model[0].can_flatten_inputs


def split_classifier(model: CrossEncoder) -> CrossEncoder:
    """Returns the same BERT cross-encoder as an encoder, first-token pooling and two dense layers.

    sentence-transformers cannot unpad a sequence classifier, whose head reads a fixed position.
    """
    classifier = model[0].auto_model
    dropouts = "attention_probs_dropout_prob", "hidden_dropout_prob"
    encoder = Transformer(
        classifier.name_or_path,
        config_kwargs={name: getattr(classifier.config, name) for name in dropouts},
    )

    def copy_layer(layer: torch.nn.Linear, activation: torch.nn.Module, output_name: str) -> Dense:
        return Dense(
            layer.in_features,
            layer.out_features,
            activation_function=activation,
            init_weight=layer.weight.detach(),
            init_bias=layer.bias.detach(),
            module_output_name=output_name,
        )

    modules = [
        encoder,
        Pooling(classifier.config.hidden_size, "cls"),
        copy_layer(classifier.bert.pooler.dense, torch.nn.Tanh(), "sentence_embedding"),
        copy_layer(classifier.classifier, torch.nn.Identity(), "scores"),
    ]
    return CrossEncoder(
        modules=modules, activation_fn=model.activation_fn, device=str(model.device)
    )


class MergedRankingLoss(MultipleNegativesRankingLoss):
    """The same loss, with all unpadded columns in one forward pass.

    sentence-transformers 6.4 merges padded columns only, and runs a pass for each unpadded one.
    """

    def forward(self, sentence_features: Iterable[dict], labels: torch.Tensor) -> torch.Tensor:
        """Returns the loss of a batch, given as one dictionary of features for each column."""
        columns = list(sentence_features)
        if "cu_seq_lens_q" not in columns[0]:
            return super().forward(columns, labels)
        embeddings = self.model(_merge_columns(columns))["sentence_embedding"]
        return self.compute_loss_from_embeddings(list(embeddings.chunk(len(columns))), labels)


def _merge_columns(columns: list[dict]) -> dict:
    first = columns[0]
    merged = dict(first)
    for name in first.keys() & {"input_ids", "position_ids", "token_type_ids"}:
        merged[name] = torch.cat([column[name] for column in columns], 1)
    row_count = len(first["cu_seq_lens_q"]) - 1
    merged["seq_idx"] = torch.cat(
        [column["seq_idx"] + index * row_count for index, column in enumerate(columns)], 1
    )
    starts = itertools.accumulate((c["input_ids"].shape[1] for c in columns[:-1]), initial=0)
    ends = [c["cu_seq_lens_q"][1:] + start for c, start in zip(columns, starts, strict=True)]
    merged["cu_seq_lens_q"] = merged["cu_seq_lens_k"] = torch.cat(
        [first["cu_seq_lens_q"][:1], *ends]
    )
    merged["max_length_q"] = merged["max_length_k"] = max(c["max_length_q"] for c in columns)
    return merged
