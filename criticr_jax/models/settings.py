"""Which embedder to load, and how to run it. Importing this starts no JAX."""

import os
from typing import Annotated, Literal

import pydantic

from criticr_jax.data.settings import Settings

Pooling = Literal["mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Precision = Literal["auto", "bfloat16", "float32"]
Kernels = Literal["auto", "triton", "xla"]
ModelName = Annotated[
    str,
    pydantic.BeforeValidator(
        lambda name: os.fspath(name) if isinstance(name, os.PathLike) else name
    ),
]


class ComputeSettings(Settings):
    """How a device runs a model."""

    precision: Precision = "auto"
    """The type that matrices are multiplied in; auto is bfloat16 where the hardware has it."""
    kernels: Kernels = "auto"
    """What runs a model on a GPU in bfloat16. auto is the fused Triton kernels if they pass a check
    against XLA on this device; triton skips the check."""


class ModelSettings(ComputeSettings):
    model: ModelName
    """The embedder: a Hugging Face name, or a folder."""
    pooling: Pooling | None = None
    """Replaces the folder's pooling. Required for a folder that states none."""
    query_prompt: str | None = None
    """Put before each query in place of the folder's prompt, as E5 needs "query: ".
    {instruction} in it stands for a search's instruction."""
    passage_prompt: str | None = None
    """Put before each passage in place of the folder's prompt, as E5 needs "passage: "."""
    max_length: int | None = pydantic.Field(default=None, ge=8)
    """Texts are cut to this many tokens, in place of the folder's limit."""
    head_width: int | None = pydantic.Field(default=None, ge=1)
    """The width of the vectors, for a model such as Stella with a Dense head for each width."""
