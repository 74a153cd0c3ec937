"""Trains an embedder on every host that runs this, then exports it.

python train/embedder.py configs/critic-embed.yaml PAIRS OUT
"""

import argparse
import logging

import criticr_jax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recipe")
parser.add_argument("pairs", help="A folder that mine wrote, or a JSON Lines file.")
parser.add_argument("out", help="Gets training/ and model/. All hosts must share it.")
job = parser.parse_args()
logging.basicConfig()
logging.getLogger("criticr_jax").setLevel(logging.INFO)

settings = criticr_jax.read_recipe(job.recipe, "train")
criticr_jax.train(**settings | {"pairs": job.pairs, "out": f"{job.out}/training"})
criticr_jax.export(checkpoint=f"{job.out}/training", out=f"{job.out}/model")
