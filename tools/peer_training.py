"""The peers that train an embedder: sentence-transformers' trainer, and plain PyTorch loops."""

import functools
import multiprocessing
import shutil
import time

import contenders
import numpy as np
from contenders import Job

_TEMPERATURE, _LEARNING_RATE = 0.05, 5e-5
_WORKER_COUNT, _WORKERS_SHARED_MEMORY = 4, 2**30
# About 256 passages. Counted in tokens, a mini-batch of short queries also fills the GPU.
_MINI_BATCH_TOKENS = 32_768


def run_trainer(
    job: Job, bfloat16: bool = False, mini_batch: int | None = None, unpadded: bool = False
) -> dict:
    """Times sentence-transformers' trainer and InfoNCE loss; with a `mini_batch`, the cached one.

    With `unpadded` it is tuned throughout: no padding, merged columns and tokenizing in workers.
    """
    import datasets
    import sentence_transformers as st
    import torch
    import unpadding
    from sentence_transformers.sentence_transformer import losses

    started = time.perf_counter()
    model = contenders.load_peer_model(job)
    options = get_trainer_options(job, bfloat16, tuned=unpadded)
    if unpadded:
        options |= _enable_workers()
        unpadded = unpadding.enable_unpadding(model)
    # Flash attention has no float32 kernel.
    with torch.autocast(model.device.type, torch.bfloat16, enabled=unpadded):
        vectors = model.encode(_read_sample(job), normalize_embeddings=True)
    np.save(job.out / "vectors.npy", vectors)
    loss = unpadding.MergedRankingLoss if unpadded else losses.MultipleNegativesRankingLoss
    if mini_batch:
        loss = functools.partial(
            losses.CachedMultipleNegativesRankingLoss,
            mini_batch_size=mini_batch,
            mini_batch_num_tokens=_MINI_BATCH_TOKENS if unpadded else None,
        )
    trainer = st.SentenceTransformerTrainer(
        model=model,
        args=st.SentenceTransformerTrainingArguments(**options),
        train_dataset=datasets.Dataset.from_dict(dict(zip("qpn", _read_columns(job), strict=True))),
        loss=loss(model, scale=1 / _TEMPERATURE),
    )
    details = {"unpadded": unpadded, "worker_count": trainer.args.dataloader_num_workers}
    return time_trainer(trainer, job, started) | details


def get_trainer_options(job: Job, bfloat16: bool, tuned: bool) -> dict:
    """Returns a trainer's arguments. If `tuned`, its host does not wait for each step."""
    import torch

    options = {
        "output_dir": str(job.out),
        "per_device_train_batch_size": job.batch_size,
        "max_steps": job.warm_up_steps + job.peer_steps,
        "learning_rate": _LEARNING_RATE,
        "bf16": bfloat16,
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if tuned:
        options |= {"logging_nan_inf_filter": False, "accelerator_config": {"non_blocking": True}}
    return options


def time_trainer(trainer, job: Job, started: float) -> dict:
    """Runs `trainer`, and times its steps after the warm-up."""
    import transformers

    boundaries = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            # Synchronizing at other steps would stop the host from running ahead of the device.
            if state.global_step in (job.warm_up_steps, job.warm_up_steps + job.peer_steps):
                boundaries.append(_get_synchronized_time())

        on_train_begin = on_step_end

    trainer.add_callback(Clock())
    loss = trainer.train().training_loss
    return _summarize_steps(job, started, *boundaries, loss)


def run_loop(job: Job, style: str) -> dict:
    """Times a bfloat16 loop over a class of torch_encoders, with its batches on the device."""
    import torch
    import torch_encoders

    started = time.perf_counter()
    model = contenders.load_peer_model(job).eval()
    encoder = getattr(torch_encoders, style)(model)
    autocast = functools.partial(torch.autocast, model.device.type, torch.bfloat16)
    # Before compiling: without dropout and gradients this would be a second, untimed graph.
    with torch.no_grad(), autocast():
        vectors = encoder(encoder.prepare([_read_sample(job)]))
    np.save(job.out / "vectors.npy", vectors.float().cpu().numpy())
    encoder.compile()
    columns, size = _read_columns(job), job.batch_size
    batches = [
        encoder.prepare([column[step * size : (step + 1) * size] for column in columns])
        for step in range(job.peer_steps)
    ]
    optimizer = torch.optim.AdamW(model.train().parameters(), _LEARNING_RATE, fused=True)
    labels = torch.arange(size, device=model.device)

    def run_steps() -> torch.Tensor:
        for batch in batches:
            with autocast():
                queries, positives, negatives = encoder(batch).float().split(size)
            scores = torch.cat([queries @ positives.T, (queries * negatives).sum(1, True)], 1)
            loss = torch.nn.functional.cross_entropy(scores / _TEMPERATURE, labels)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    # The first pass compiles, and warms up the allocator and the kernels for every shape.
    run_steps()
    if torch.cuda.is_available():
        # The buffers of the compiler's autotuning are no part of a step's memory.
        torch.cuda.reset_peak_memory_stats()
    with torch.compiler.set_stance("fail_on_recompile"):
        warm, loss, ended = _get_synchronized_time(), run_steps(), _get_synchronized_time()
    return _summarize_steps(job, started, warm, ended, float(loss)) | {"style": style}


def _summarize_steps(job: Job, started: float, warm: float, ended: float, loss: float) -> dict:
    if not np.isfinite(loss):
        raise FloatingPointError(f"The peer's training loss is {loss}.")
    timing = contenders.timing(job, (ended - warm) / job.peer_steps, warm - started)
    return timing | contenders.torch_memory()


def _enable_workers() -> dict:
    # Workers return batches through shared memory, of which a container may have 64 MB.
    if shutil.disk_usage("/dev/shm").free < _WORKERS_SHARED_MEMORY:
        return {}
    # With another start method, each worker would import the libraries again.
    multiprocessing.set_start_method("fork", force=True)
    return {"dataloader_num_workers": _WORKER_COUNT}


def _read_sample(job: Job) -> list[str]:
    return [row["contents"] for row in contenders.read_lines(job.sample)]


def _read_columns(job: Job) -> list[list[str]]:
    rows = contenders.read_lines(job.pairs)
    return [[r["query"] for r in rows], [r["pos"][0] for r in rows], [r["neg"][0] for r in rows]]


def _get_synchronized_time() -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
