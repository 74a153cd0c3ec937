"""Collects trajectories. In a SLURM job array, each task takes its own shard.

python infer/collect.py configs/eight-gpus.yaml INDEX OUT QUESTIONS...
"""

import argparse
import logging
import os

import criticr_jax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recipe")
parser.add_argument("index", help="A folder that index wrote, or the URL of a /retrieve server.")
parser.add_argument("out", help="The folder for the trajectories. All shards must share it.")
parser.add_argument("questions", nargs="+")
parser.add_argument(
    "--shards",
    default=os.environ.get("SLURM_ARRAY_TASK_COUNT", "1"),
    help="Give it when you submit only some tasks of an array again.",
)
job = parser.parse_args()
logging.basicConfig()
logging.getLogger("criticr_jax").setLevel(logging.INFO)

shard = f"{os.environ.get('SLURM_ARRAY_TASK_ID', 0)}/{job.shards}"
# An index remembers its own model.
own = {
    "index": job.index,
    "out": job.out,
    "questions": job.questions,
    "shard": shard,
    "model": None,
}
print(criticr_jax.collect(**criticr_jax.read_recipe(job.recipe, "collect") | own))
