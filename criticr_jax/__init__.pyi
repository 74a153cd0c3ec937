# tools/reference.py writes this file. It takes whatever the configs can convert.
# fmt: off
# ruff: noqa
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from criticr_jax.asking import Agent as Agent
from criticr_jax.data.errors import CriticrError as CriticrError
from criticr_jax.recipes import read_recipe as read_recipe
from criticr_jax.retrieval.index import Index as Index

type _Path = str | os.PathLike[str]

def demo(
    *, out: _Path = ..., seed: int = ...
) -> dict[str, Any]:
    """Run the whole loop on a synthetic sample, with no GPU, server or key."""

def run(
    *, precision: Literal['auto', 'bfloat16', 'float32'] = ...,
    kernels: Literal['auto', 'triton', 'xla'] = ..., model: _Path = ...,
    pooling: Literal['mean', 'cls', 'max', 'mean_sqrt_len_tokens', 'weightedmean', 'lasttoken'] | None = ...,
    query_prompt: str | None = ..., passage_prompt: str | None = ..., max_length: int | None = ...,
    head_width: int | None = ..., skip_bad_lines: bool = ..., columns: Mapping[str, Any] = ...,
    corpus: _Path | Sequence[_Path], corpus_encoding: str | None = ...,
    passage_characters: int = ..., coordinator: str | None = ..., process_count: int | None = ...,
    process_index: int | None = ..., encoding: str | None = ...,
    kind: Literal['auto', 'exact', 'scann'] = ..., recall_target: float = ...,
    scann_memory_gib: float = ..., storage: Literal['auto', 'float32', 'float16'] = ...,
    shard_rows: int = ..., structured_outputs: bool = ..., reasoner_tokenizer: str | None = ...,
    sampling_temperature: float = ..., context_tokens: int = ..., thinking_tokens: int = ...,
    reasoner_options: Mapping[str, Any] = ..., reasoner: str, critic: str | None = ...,
    protocol: Literal['search-r1', 'critic-r', 'r1-searcher', 'react'] = ...,
    builtin_searches: Literal['until-confident', 'two'] = ..., prompt_template: _Path | None = ...,
    judge_template: _Path | None = ..., refiner_template: _Path | None = ...,
    all_reasons: bool = ..., reasoner_tokens: int = ..., trace_tokens: int = ...,
    probe_tokens: int = ..., critic_tokens: int = ..., critic_options: Mapping[str, Any] = ...,
    k: int = ..., refinements: int = ..., max_searches: int = ..., instruction: str = ...,
    query_template: str = ..., traces: bool = ..., skip_rejected: bool | None = ...,
    reasoner_url: str | Sequence[str] | None = ..., critic_url: str | Sequence[str] | None = ...,
    reasoner_key_variable: str | None = ..., critic_key_variable: str | None = ...,
    concurrency: int = ..., request_seconds: float = ..., patience_seconds: float = ...,
    retries: int = ..., engine_options: Mapping[str, Any] = ...,
    critic_engine_options: Mapping[str, Any] = ..., reasoner_devices: str | None = ...,
    critic_devices: str | None = ..., retriever_device: Literal['auto', 'cpu', 'accelerator'] = ...,
    retriever_memory_fraction: float | None = ..., index_negatives: int = ...,
    answer_depth: int = ..., correct: str | Callable[..., bool] | None = ...,
    f1_threshold: float = ..., max_negatives: int = ..., default_instruction: bool = ...,
    rewritten_queries: bool = ..., tokens_per_chunk: int | None = ...,
    sharding: Literal['auto', 'data', 'full'] = ..., remat: bool | None = ...,
    batch_size: int = ..., learning_rate: float = ..., weight_decay: float = ...,
    warmup_fraction: float = ..., max_gradient_norm: float = ..., seed: int = ...,
    checkpoint_seconds: float = ..., epochs: int | None = ..., temperature: float = ...,
    oversample: int = ..., hard_negative_scale: float = ..., matryoshka: int | Sequence[int] = ...,
    validation_fraction: float = ..., select: bool = ..., blends: float | Sequence[float] = ...,
    strict_yes_no: bool = ..., questions: _Path | Sequence[_Path] | None = ...,
    eval_questions: _Path | Sequence[_Path] | None = ..., rounds: int = ...,
    variants: Mapping[str, Any] = ...,
    systems: Literal['baseline', 'equal-budget', 'critic-r-zero', 'critic-embed', 'critic-r', 'no-feedback'] | Sequence[Literal['baseline', 'equal-budget', 'critic-r-zero', 'critic-embed', 'critic-r', 'no-feedback']] = ...,
    arms: Mapping[str, Any] = ..., retrievers: Mapping[str, Any] = ...,
    driver_python: _Path | None = ..., driver_devices: str | None = ...,
    train_devices: str | None = ..., check_resources: bool = ..., out: _Path
) -> dict[str, Any]:
    """Index, collect, mine, train, export, index again, and compare the systems."""

def plan(
    *, precision: Literal['auto', 'bfloat16', 'float32'] = ...,
    kernels: Literal['auto', 'triton', 'xla'] = ..., model: _Path = ...,
    pooling: Literal['mean', 'cls', 'max', 'mean_sqrt_len_tokens', 'weightedmean', 'lasttoken'] | None = ...,
    query_prompt: str | None = ..., passage_prompt: str | None = ..., max_length: int | None = ...,
    head_width: int | None = ..., skip_bad_lines: bool = ..., columns: Mapping[str, Any] = ...,
    corpus: _Path | Sequence[_Path], corpus_encoding: str | None = ...,
    passage_characters: int = ..., coordinator: str | None = ..., process_count: int | None = ...,
    process_index: int | None = ..., encoding: str | None = ...,
    kind: Literal['auto', 'exact', 'scann'] = ..., recall_target: float = ...,
    scann_memory_gib: float = ..., storage: Literal['auto', 'float32', 'float16'] = ...,
    shard_rows: int = ..., structured_outputs: bool = ..., reasoner_tokenizer: str | None = ...,
    sampling_temperature: float = ..., context_tokens: int = ..., thinking_tokens: int = ...,
    reasoner_options: Mapping[str, Any] = ..., reasoner: str, critic: str | None = ...,
    protocol: Literal['search-r1', 'critic-r', 'r1-searcher', 'react'] = ...,
    builtin_searches: Literal['until-confident', 'two'] = ..., prompt_template: _Path | None = ...,
    judge_template: _Path | None = ..., refiner_template: _Path | None = ...,
    all_reasons: bool = ..., reasoner_tokens: int = ..., trace_tokens: int = ...,
    probe_tokens: int = ..., critic_tokens: int = ..., critic_options: Mapping[str, Any] = ...,
    k: int = ..., refinements: int = ..., max_searches: int = ..., instruction: str = ...,
    query_template: str = ..., traces: bool = ..., skip_rejected: bool | None = ...,
    reasoner_url: str | Sequence[str] | None = ..., critic_url: str | Sequence[str] | None = ...,
    reasoner_key_variable: str | None = ..., critic_key_variable: str | None = ...,
    concurrency: int = ..., request_seconds: float = ..., patience_seconds: float = ...,
    retries: int = ..., engine_options: Mapping[str, Any] = ...,
    critic_engine_options: Mapping[str, Any] = ..., reasoner_devices: str | None = ...,
    critic_devices: str | None = ..., retriever_device: Literal['auto', 'cpu', 'accelerator'] = ...,
    retriever_memory_fraction: float | None = ..., index_negatives: int = ...,
    answer_depth: int = ..., correct: str | Callable[..., bool] | None = ...,
    f1_threshold: float = ..., max_negatives: int = ..., default_instruction: bool = ...,
    rewritten_queries: bool = ..., tokens_per_chunk: int | None = ...,
    sharding: Literal['auto', 'data', 'full'] = ..., remat: bool | None = ...,
    batch_size: int = ..., learning_rate: float = ..., weight_decay: float = ...,
    warmup_fraction: float = ..., max_gradient_norm: float = ..., seed: int = ...,
    checkpoint_seconds: float = ..., epochs: int | None = ..., temperature: float = ...,
    oversample: int = ..., hard_negative_scale: float = ..., matryoshka: int | Sequence[int] = ...,
    validation_fraction: float = ..., select: bool = ..., blends: float | Sequence[float] = ...,
    strict_yes_no: bool = ..., questions: _Path | Sequence[_Path] | None = ...,
    eval_questions: _Path | Sequence[_Path] | None = ..., rounds: int = ...,
    variants: Mapping[str, Any] = ...,
    systems: Literal['baseline', 'equal-budget', 'critic-r-zero', 'critic-embed', 'critic-r', 'no-feedback'] | Sequence[Literal['baseline', 'equal-budget', 'critic-r-zero', 'critic-embed', 'critic-r', 'no-feedback']] = ...,
    arms: Mapping[str, Any] = ..., retrievers: Mapping[str, Any] = ...,
    driver_python: _Path | None = ..., driver_devices: str | None = ...,
    train_devices: str | None = ..., check_resources: bool = ..., out: _Path | None = ...,
    assume_passages: int | None = ..., assume_pairs: int | None = ...,
    assume_platform: Literal['cpu', 'gpu', 'tpu'] | None = ..., assume_hosts: int | None = ...,
    assume_devices_per_host: int | None = ..., assume_device_gib: float | None = ...,
    assume_host_gib: float | None = ...
) -> dict[str, Any]:
    """Estimate a run's memory, disk and LLM calls, and start nothing."""

def index(
    *, precision: Literal['auto', 'bfloat16', 'float32'] = ...,
    kernels: Literal['auto', 'triton', 'xla'] = ..., model: _Path = ...,
    pooling: Literal['mean', 'cls', 'max', 'mean_sqrt_len_tokens', 'weightedmean', 'lasttoken'] | None = ...,
    query_prompt: str | None = ..., passage_prompt: str | None = ..., max_length: int | None = ...,
    head_width: int | None = ..., skip_bad_lines: bool = ..., columns: Mapping[str, Any] = ...,
    corpus: _Path | Sequence[_Path], corpus_encoding: str | None = ...,
    passage_characters: int = ..., coordinator: str | None = ..., process_count: int | None = ...,
    process_index: int | None = ..., encoding: str | None = ...,
    kind: Literal['auto', 'exact', 'scann', 'bm25'] = ..., recall_target: float = ...,
    scann_memory_gib: float = ..., storage: Literal['auto', 'float32', 'float16'] = ...,
    shard_rows: int = ..., out: _Path, vectors: _Path | None = ..., check_vectors: bool = ...,
    tuning_questions: _Path | None = ..., search_on_cpu: bool = ..., language: str = ...
) -> dict[str, Any]:
    """Encode a corpus and build an index of it."""

def search(
    *, precision: Literal['auto', 'bfloat16', 'float32'] = ...,
    kernels: Literal['auto', 'triton', 'xla'] = ..., model: _Path | None = ...,
    skip_bad_lines: bool = ..., columns: Mapping[str, Any] = ..., encoding: str | None = ...,
    index: str | _Path, query: str | None = ..., questions: _Path | None = ..., k: int = ...
) -> list[list[dict[str, Any]]]:
    """Search an index, giving a list of id, score and contents for each query."""

def serve(
    *, precision: Literal['auto', 'bfloat16', 'float32'] = ...,
    kernels: Literal['auto', 'triton', 'xla'] = ..., model: _Path | None = ..., index: _Path,
    host: str = ..., port: int = ..., k: int = ..., batch_size: int | None = ...,
    warm_up: bool = ...
) -> dict[str, Any]:
    """Serve an index over HTTP, in Search-R1's /retrieve protocol."""

def encode(
    *, precision: Literal['auto', 'bfloat16', 'float32'] = ...,
    kernels: Literal['auto', 'triton', 'xla'] = ..., model: _Path,
    pooling: Literal['mean', 'cls', 'max', 'mean_sqrt_len_tokens', 'weightedmean', 'lasttoken'] | None = ...,
    query_prompt: str | None = ..., passage_prompt: str | None = ..., max_length: int | None = ...,
    head_width: int | None = ..., skip_bad_lines: bool = ..., columns: Mapping[str, Any] = ...,
    corpus: _Path | Sequence[_Path], corpus_encoding: str | None = ...,
    passage_characters: int = ..., coordinator: str | None = ..., process_count: int | None = ...,
    process_index: int | None = ..., out: _Path, storage: Literal['float32', 'float16'] = ...
) -> dict[str, Any]:
    """Write a corpus's vectors to a .npy file."""

def collect(
    *, structured_outputs: bool = ..., reasoner_tokenizer: str | None = ...,
    sampling_temperature: float = ..., context_tokens: int = ..., thinking_tokens: int = ...,
    reasoner_options: Mapping[str, Any] = ..., reasoner: str, critic: str | None = ...,
    protocol: Literal['search-r1', 'critic-r', 'r1-searcher', 'react'] = ...,
    builtin_searches: Literal['until-confident', 'two'] = ..., prompt_template: _Path | None = ...,
    judge_template: _Path | None = ..., refiner_template: _Path | None = ...,
    all_reasons: bool = ..., reasoner_tokens: int = ..., trace_tokens: int = ...,
    probe_tokens: int = ..., critic_tokens: int = ..., critic_options: Mapping[str, Any] = ...,
    k: int = ..., refinements: int = ..., max_searches: int = ..., instruction: str = ...,
    query_template: str = ..., traces: bool = ..., skip_rejected: bool | None = ...,
    reasoner_url: str | Sequence[str] | None = ..., critic_url: str | Sequence[str] | None = ...,
    reasoner_key_variable: str | None = ..., critic_key_variable: str | None = ...,
    concurrency: int = ..., request_seconds: float = ..., patience_seconds: float = ...,
    retries: int = ..., engine_options: Mapping[str, Any] = ...,
    critic_engine_options: Mapping[str, Any] = ..., reasoner_devices: str | None = ...,
    critic_devices: str | None = ..., retriever_device: Literal['auto', 'cpu', 'accelerator'] = ...,
    retriever_memory_fraction: float | None = ...,
    precision: Literal['auto', 'bfloat16', 'float32'] = ...,
    kernels: Literal['auto', 'triton', 'xla'] = ..., model: _Path | None = ..., probe: bool = ...,
    stopper: _Path | None = ..., stop_after: int | None = ..., skip_bad_lines: bool = ...,
    columns: Mapping[str, Any] = ..., encoding: str | None = ..., out: _Path, shard: str = ...,
    questions: _Path | Sequence[_Path], index: str | _Path, retry_failed: bool = ...
) -> dict[str, Any]:
    """Run the search agent on questions, and record its trajectories."""

def probe(
    *, structured_outputs: bool = ..., reasoner_tokenizer: str | None = ...,
    sampling_temperature: float = ..., context_tokens: int = ..., thinking_tokens: int = ...,
    reasoner_options: Mapping[str, Any] = ..., reasoner: str, critic: str | None = ...,
    protocol: Literal['search-r1', 'critic-r', 'r1-searcher', 'react'] = ...,
    builtin_searches: Literal['until-confident', 'two'] = ..., prompt_template: _Path | None = ...,
    judge_template: _Path | None = ..., refiner_template: _Path | None = ...,
    all_reasons: bool = ..., reasoner_tokens: int = ..., trace_tokens: int = ...,
    probe_tokens: int = ..., critic_tokens: int = ..., critic_options: Mapping[str, Any] = ...,
    k: int = ..., refinements: int = ..., max_searches: int = ..., instruction: str = ...,
    query_template: str = ..., traces: bool = ..., skip_rejected: bool | None = ...,
    reasoner_url: str | Sequence[str] | None = ..., critic_url: str | Sequence[str] | None = ...,
    reasoner_key_variable: str | None = ..., critic_key_variable: str | None = ...,
    concurrency: int = ..., request_seconds: float = ..., patience_seconds: float = ...,
    retries: int = ..., engine_options: Mapping[str, Any] = ...,
    critic_engine_options: Mapping[str, Any] = ..., reasoner_devices: str | None = ...,
    critic_devices: str | None = ..., retriever_device: Literal['auto', 'cpu', 'accelerator'] = ...,
    retriever_memory_fraction: float | None = ...,
    precision: Literal['auto', 'bfloat16', 'float32'] = ...,
    kernels: Literal['auto', 'triton', 'xla'] = ..., skip_bad_lines: bool = ..., out: _Path,
    shard: str = ..., trajectories: _Path | Sequence[_Path]
) -> dict[str, Any]:
    """Record the answer that the reasoner would give after each thought of saved trajectories."""

def show(
    *, trajectories: _Path, id: str | None = ...
) -> dict[str, Any]:
    """Show one trajectory."""

def convert(
    *, skip_bad_lines: bool = ..., columns: Mapping[str, Any] = ..., encoding: str | None = ...,
    files: _Path | Sequence[_Path], out: _Path,
    protocol: Literal['search-r1', 'critic-r', 'r1-searcher', 'react'] | None = ...,
    questions: _Path | Sequence[_Path] | None = ..., dataset: str = ...
) -> dict[str, Any]:
    """Import the Critic-R authors' files, or raw transcripts of search agents."""

def questions(
    *, skip_bad_lines: bool = ..., columns: Mapping[str, Any] = ...,
    corpus: _Path | Sequence[_Path], corpus_encoding: str | None = ...,
    passage_characters: int = ..., structured_outputs: bool = ...,
    reasoner_tokenizer: str | None = ..., sampling_temperature: float = ...,
    context_tokens: int = ..., thinking_tokens: int = ...,
    reasoner_options: Mapping[str, Any] = ..., reasoner_url: str | Sequence[str] | None = ...,
    critic_url: str | Sequence[str] | None = ..., reasoner_key_variable: str | None = ...,
    critic_key_variable: str | None = ..., concurrency: int = ..., request_seconds: float = ...,
    patience_seconds: float = ..., retries: int = ..., engine_options: Mapping[str, Any] = ...,
    critic_engine_options: Mapping[str, Any] = ..., reasoner_devices: str | None = ...,
    critic_devices: str | None = ..., retriever_device: Literal['auto', 'cpu', 'accelerator'] = ...,
    retriever_memory_fraction: float | None = ..., reasoner: str, out: _Path, count: int = ...,
    seed: int = ...
) -> dict[str, Any]:
    """Have an LLM write synthetic questions and answers about a corpus."""

def mine(
    *, skip_bad_lines: bool = ..., columns: Mapping[str, Any] = ..., encoding: str | None = ...,
    index_negatives: int = ..., answer_depth: int = ...,
    correct: str | Callable[..., bool] | None = ..., f1_threshold: float = ...,
    max_negatives: int = ..., default_instruction: bool = ..., rewritten_queries: bool = ...,
    trajectories: _Path | Sequence[_Path], eval_questions: _Path | Sequence[_Path] | None = ...,
    out: _Path, precision: Literal['auto', 'bfloat16', 'float32'] = ...,
    kernels: Literal['auto', 'triton', 'xla'] = ..., model: _Path | None = ...,
    index: str | _Path | None = ...
) -> dict[str, Any]:
    """Turn trajectories into training pairs."""

def train(
    *, precision: Literal['auto', 'bfloat16', 'float32'] = ...,
    kernels: Literal['auto', 'triton', 'xla'] = ..., model: _Path,
    pooling: Literal['mean', 'cls', 'max', 'mean_sqrt_len_tokens', 'weightedmean', 'lasttoken'] | None = ...,
    query_prompt: str | None = ..., passage_prompt: str | None = ..., max_length: int | None = ...,
    head_width: int | None = ..., skip_bad_lines: bool = ..., columns: Mapping[str, Any] = ...,
    encoding: str | None = ..., coordinator: str | None = ..., process_count: int | None = ...,
    process_index: int | None = ..., tokens_per_chunk: int | None = ...,
    sharding: Literal['auto', 'data', 'full'] = ..., remat: bool | None = ...,
    batch_size: int = ..., learning_rate: float = ..., weight_decay: float = ...,
    warmup_fraction: float = ..., max_gradient_norm: float = ..., seed: int = ...,
    checkpoint_seconds: float = ..., epochs: int | None = ..., temperature: float = ...,
    oversample: int = ..., hard_negative_scale: float = ..., matryoshka: int | Sequence[int] = ...,
    validation_fraction: float = ..., pairs: _Path, out: _Path
) -> dict[str, Any]:
    """Fine-tune an embedder on pairs."""

def export(
    *, checkpoint: _Path | None = ..., pairs: _Path | None = ...,
    layout: Literal['flagembedding', 'tevatron', 'sentence-transformers'] = ..., out: _Path,
    blend: float = ...
) -> dict[str, Any]:
    """Write the best checkpoint as a sentence-transformers folder, or mined pairs as JSON Lines."""

def fit_stopper(
    *,
    regressors: Literal['six', 'shared', 'none'] | Sequence[Literal['six', 'shared', 'none']] = ...,
    rule: Literal['auto'] | Literal['paper', 'shared', 'signals', 'gain-paper', 'gain-record', 'gain-shared', 'gain-probes', 'gain-all', 'cap'] = ...,
    keep_quality: float = ..., confidence: float = ...,
    thresholds: float | Sequence[float] | None = ..., window: int = ...,
    reasoner_billions: float = ..., critic_billions: float | None = ...,
    prompt_token_cost: float = ..., retrieval_cost: float = ...,
    precision: Literal['auto', 'bfloat16', 'float32'] = ...,
    kernels: Literal['auto', 'triton', 'xla'] = ..., encoder: _Path = ...,
    regressor_epochs: int | None = ..., regressor_batch_size: int | None = ...,
    regressor_learning_rate: float | None = ..., regressor_loss: Literal['squared', 'huber'] = ...,
    final_answers: bool = ..., seed: int = ..., skip_bad_lines: bool = ...,
    tokens_per_chunk: int | None = ..., sharding: Literal['auto', 'data', 'full'] = ...,
    remat: bool | None = ..., trajectories: _Path | Sequence[_Path],
    eval_trajectories: _Path | Sequence[_Path] | None = ..., out: _Path, reuse: _Path | None = ...,
    checkpoint_seconds: float = ..., model: _Path | None = ..., coordinator: str | None = ...,
    process_count: int | None = ..., process_index: int | None = ...,
    index: str | _Path | None = ...
) -> dict[str, Any]:
    """Learn from probed trajectories when to stop the agent early."""

def eval(
    *, precision: Literal['auto', 'bfloat16', 'float32'] = ...,
    kernels: Literal['auto', 'triton', 'xla'] = ..., model: _Path | None = ...,
    skip_bad_lines: bool = ..., columns: Mapping[str, Any] = ..., encoding: str | None = ...,
    strict_yes_no: bool = ..., trajectories: _Path | None = ..., index: str | _Path | None = ...,
    questions: _Path | Sequence[_Path] | None = ..., beir: _Path | None = ...,
    run_file: _Path | None = ..., baseline: str | _Path | None = ...,
    depths: int | Sequence[int] = ...
) -> dict[str, Any]:
    """Score trajectories or an index, alone or against a baseline."""

def report(
    *, folder: _Path, stopper: _Path | None = ...
) -> dict[str, Any]:
    """Write report.html again from a run's results.json."""

def doctor(
    *, precision: Literal['auto', 'bfloat16', 'float32'] = ...,
    kernels: Literal['auto', 'triton', 'xla'] = ..., model: _Path = ...,
    pooling: Literal['mean', 'cls', 'max', 'mean_sqrt_len_tokens', 'weightedmean', 'lasttoken'] | None = ...,
    query_prompt: str | None = ..., passage_prompt: str | None = ..., max_length: int | None = ...,
    head_width: int | None = ..., structured_outputs: bool = ...,
    reasoner_tokenizer: str | None = ..., sampling_temperature: float = ...,
    context_tokens: int = ..., thinking_tokens: int = ...,
    reasoner_options: Mapping[str, Any] = ..., reasoner: str = ..., critic: str | None = ...,
    protocol: Literal['search-r1', 'critic-r', 'r1-searcher', 'react'] = ...,
    builtin_searches: Literal['until-confident', 'two'] = ..., prompt_template: _Path | None = ...,
    judge_template: _Path | None = ..., refiner_template: _Path | None = ...,
    all_reasons: bool = ..., reasoner_tokens: int = ..., trace_tokens: int = ...,
    probe_tokens: int = ..., critic_tokens: int = ..., critic_options: Mapping[str, Any] = ...,
    reasoner_url: str | Sequence[str] | None = ..., critic_url: str | Sequence[str] | None = ...,
    reasoner_key_variable: str | None = ..., critic_key_variable: str | None = ...,
    concurrency: int = ..., request_seconds: float = ..., patience_seconds: float = ...,
    retries: int = ..., engine_options: Mapping[str, Any] = ...,
    critic_engine_options: Mapping[str, Any] = ..., reasoner_devices: str | None = ...,
    critic_devices: str | None = ..., retriever_device: Literal['auto', 'cpu', 'accelerator'] = ...,
    retriever_memory_fraction: float | None = ..., index: str | _Path | None = ...
) -> dict[str, Any]:
    """Check the devices, versions, fast paths and servers, and say how to mend each problem."""
