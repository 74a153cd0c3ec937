"""The rows of the speed tables in docs/benchmarks.md, as arguments of bench.py, in named parts."""

from collections.abc import Sequence

_TRAIN = "train-merged train-unpadded train-compiled"
_STELLA = "--size stella --batch-size 32"

CPU_PARTS = {
    "search": ["search", "search-exact search-one --rows 1000000"],
    "minilm": [
        "train-default train-bfloat16 encode stopper --steps 6",
        "train-default train-bfloat16 encode --steps 6 --batch-size 16 --passages 200 "
        "--lengths uniform",
    ],
    "base": [
        "train-default train-bfloat16 encode --steps 4 --batch-size 8 --passages 200 --size base"
    ],
    "stella": ["train-default train-bfloat16 --steps 3 --batch-size 4 --size stella"],
    "large-batch": ["train-cached --lengths short"],
    "collect": ["collect-lock-step"],
}
# Each part is sized to take under 9 minutes and 40 GB of disk on an H100, with empty caches.
GPU_PARTS = {
    "base": [_TRAIN, f"{_TRAIN} --lengths uniform"],
    "stella": [f"{_TRAIN} {_STELLA} --warm-start"],
    "stella-uniform": [f"{_TRAIN} {_STELLA} --lengths uniform"],
    "large-batch": ["train-cached"],
    "cross-encoder": ["stopper-bfloat16 stopper-unpadded"],
    "encode": ["encode-bfloat16 encode-unpadded"],
    "search": [
        "search-exact search-one --passages 50000",
        "search-exact search-one --passages 50000 --rows 2000000",
    ],
    "defaults": [
        "train-default train-bfloat16 encode-default stopper-default --steps 30",
        "train-default --size minilm --steps 30",
    ],
}


def get_rows(on_gpu: bool, part_names: Sequence[str] = ()) -> list[list[str]]:
    """Returns the rows of the named parts of a device's table, or with no names of all parts."""
    parts = GPU_PARTS if on_gpu else CPU_PARTS
    if unknown := [name for name in part_names if name not in parts]:
        raise ValueError(
            f"This device's table has no part {', '.join(unknown)}. There are: {', '.join(parts)}."
        )
    return [row.split() for name in part_names or parts for row in parts[name]]
