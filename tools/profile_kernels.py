"""Shows where a GPU's time goes in `train` or `encode`, by kind of kernel.

It takes bench.py's random model and generated text. The profiler slows the host, so the idle time
between kernels is not that of an ordinary run.
"""

import argparse
import collections
import re
import tempfile
from pathlib import Path

import jax
import workloads

import criticr_jax

# The first pattern that a kernel's name matches decides its kind.
_KINDS = {
    "attention": r"_attention_|_rotation_kernel|cudnn",
    "MLP products with their epilogues": r"_mlp_",
    "norms": r"_norm_",
    "cuBLAS products": r"nvjet|gemm|cutlass|cublas|splitK",
    "other": r"",
}


def main() -> None:
    """Runs the command, and prints the kernel times of one step."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["train", "encode"])
    parser.add_argument("--model", help="In place of random weights.")
    parser.add_argument("--size", choices=workloads.SIZES, default="base")
    parser.add_argument("--lengths", choices=workloads.PASSAGE_LENGTHS, default="natural")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=20, help="Steps, or batches to encode.")
    parser.add_argument("--kernels", choices=["auto", "triton", "xla"], default="auto")
    parser.add_argument("--top", type=int, default=15, help="How many kernels to list by name.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        trace = _record_trace(options, Path(scratch))
    program = "jit_update" if options.command == "train" else "jit_forward"
    by_name, by_kind = sum_kernel_times(trace, program), collections.Counter()
    for name, nanoseconds in by_name.items():
        by_kind[next(kind for kind in _KINDS if re.search(_KINDS[kind], name))] += nanoseconds
    rows = [
        ("all kernels", by_kind.total()),
        *by_kind.most_common(),
        *by_name.most_common(options.top),
    ]
    for name, nanoseconds in rows:
        print(f"{nanoseconds / options.steps / 1e6:8.2f} ms  {name:.90}")


def sum_kernel_times(trace: jax.profiler.ProfileData, program: str) -> collections.Counter[str]:
    """Returns the nanoseconds that each GPU kernel of the compiled `program` took."""
    times = collections.Counter()
    for plane in trace.planes:
        if plane.name.startswith("/device:GPU"):
            for event in (event for line in plane.lines for event in line.events):
                if dict(event.stats).get("hlo_module") == program:
                    times[event.name] += event.duration_ns
    return times


def _record_trace(options: argparse.Namespace, directory: Path) -> jax.profiler.ProfileData:
    if not options.model:
        workloads.write_random_model(directory / "model", options.size)
    texts = workloads.passages(2 * options.steps * options.batch_size, options.lengths, None)
    settings = {"model": options.model or directory / "model", "kernels": options.kernels}
    if options.command == "train":
        workloads.write_pairs(directory / "pairs.jsonl", texts)
        settings |= {"pairs": directory / "pairs.jsonl", "batch_size": options.batch_size}
        settings |= {"epochs": 1, "validation_fraction": 0}
    else:
        workloads.write_corpus(directory / "corpus.jsonl", texts)
        settings |= {"corpus": directory / "corpus.jsonl"}
    profiler_options = jax.profiler.ProfileOptions()
    profiler_options.python_tracer_level = profiler_options.host_tracer_level = 0
    with jax.profiler.trace(directory / "trace", profiler_options=profiler_options):
        getattr(criticr_jax, options.command)(**settings, out=directory / "output")
    return jax.profiler.ProfileData.from_file(str(next(directory.rglob("*.xplane.pb"))))


if __name__ == "__main__":
    main()
