"""Settings of indexing, encoding and search. Importing this starts no JAX."""

from typing import Literal, Self

import pydantic
from pydantic import Field, PositiveInt

from criticr_jax.data.locations import Location
from criticr_jax.data.settings import ClusterSettings, CorpusFiles, InputSettings, Settings
from criticr_jax.models.settings import ComputeSettings, ModelName, ModelSettings
from criticr_jax.retrieval.opening import IndexSource
from criticr_jax.retrieval.protocol import MOST_HITS


class IndexSettings(Settings):
    kind: Literal["auto", "exact", "scann", "bm25"] = "auto"
    """auto is exact search when the vectors are few or fit on the accelerators, else ScaNN."""
    recall_target: float = Field(default=0.95, gt=0, lt=1)
    """The share of exact search's hits that ScaNN is tuned to find."""
    scann_memory_gib: float = Field(default=4, gt=0)
    """Memory for building one part of a ScaNN index. More gives fewer parts and faster search."""
    storage: Literal["auto", "float32", "float16"] = "auto"
    """The type that vectors are stored in; auto is float16 above 200,000 passages."""
    shard_rows: PositiveInt = 8192
    """Passages in a vector file. An interrupted run loses at most three files for each device."""


class CorpusSettings(ClusterSettings, CorpusFiles, ModelSettings):
    pass


class IndexConfig(IndexSettings, InputSettings, CorpusSettings):
    model: ModelName = ""
    """The embedder: a Hugging Face name, or a folder. Required, except for BM25."""
    out: Location
    """The folder for the index."""
    vectors: Location | None = None
    """A .npy file of the corpus's vectors under this model, to use instead of encoding."""
    check_vectors: bool = True
    """Compare a sample of the given vectors with the model's own."""
    tuning_questions: Location | None = None
    """Queries like those to come, to tune ScaNN on in place of harder snippets of the corpus."""
    search_on_cpu: bool = False
    """Let auto choose for searches that will not have the accelerators, as beside vLLM."""
    language: str = "english"
    """BM25's stemmer and stop words: a language's English name, or none."""

    @pydantic.model_validator(mode="after")
    def _has_what_its_kind_needs(self) -> Self:
        if self.kind != "bm25" and not self.model:
            raise ValueError("The setting model is required: give --model.")
        if self.kind == "bm25" and self.vectors:
            raise ValueError("BM25 uses no vectors. Remove --vectors, or choose another --kind.")
        return self


class EncodeConfig(CorpusSettings):
    out: Location
    """The .npy file to write, with one row for each passage."""
    storage: Literal["float32", "float16"] = "float32"
    """The type of the file's numbers."""


class OpenIndexSettings(ComputeSettings):
    model: ModelName | None = None
    """Where the index's model is now, if it has moved. Any other model is refused."""


class SearchConfig(InputSettings, OpenIndexSettings):
    index: IndexSource
    """A folder that index wrote, or the URL of a /retrieve server."""
    query: str | None = Field(default=None, min_length=1)
    """The text to search for."""
    questions: Location | None = None
    """A file of questions to search for, in place of a query."""
    k: int = Field(default=3, ge=1, le=MOST_HITS)
    """Hits for each query."""

    @pydantic.model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.query is None) == (self.questions is None):
            raise ValueError("Give either --query or --questions.")
        return self


class ServeConfig(OpenIndexSettings):
    index: Location
    """A folder that index wrote."""
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. Any but loopback needs a token in CRITICR_RETRIEVER_KEY."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one."""
    k: int = Field(default=3, ge=1, le=MOST_HITS)
    """Hits for each query of a request that gives no topk."""
    batch_size: int | None = Field(default=None, ge=1, le=512)
    """Clients' queries that share a search. Unset: 64 on a CPU, and 512 on an accelerator."""
    warm_up: bool = True
    """Compile for the usual sizes of query and batch before answering, and not on first use."""
