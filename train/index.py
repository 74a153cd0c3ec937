"""Indexes a corpus on every host that runs this.

python train/index.py configs/critic-embed.yaml CORPUS OUT [--model TRAINED]
"""

import argparse
import logging

import criticr_jax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recipe")
parser.add_argument("corpus")
parser.add_argument("out", help="The index's folder. All hosts must share it.")
parser.add_argument("--model", help="An exported model, in place of the recipe's.")
job = parser.parse_args()
logging.basicConfig()
logging.getLogger("criticr_jax").setLevel(logging.INFO)

settings = criticr_jax.read_recipe(job.recipe, "index") | {"corpus": job.corpus, "out": job.out}
if job.model:
    # An export holds its own head and query prompt.
    settings |= {"model": job.model, "head_width": None, "query_prompt": None}
criticr_jax.index(**settings)
