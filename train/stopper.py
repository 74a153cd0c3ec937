"""Fits a stopper. Every host that runs this helps to train its regressors.

python train/stopper.py configs/stopping/search-r1.yaml OUT TRAJECTORIES... [--index INDEX]
"""

import argparse
import logging

import criticr_jax

parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
parser.add_argument("recipe")
parser.add_argument("out", help="Gets the stopper and its report. All hosts must share it.")
parser.add_argument("trajectories", nargs="+", help="Folders of probed trajectories.")
parser.add_argument("--eval-trajectories", nargs="+", help="Those to report on.")
parser.add_argument("--index", help="The index or URL that the agent searched.")
job = vars(parser.parse_args())
logging.basicConfig()
logging.getLogger("criticr_jax").setLevel(logging.INFO)

settings = criticr_jax.read_recipe(job.pop("recipe"), "fit-stopper")
print(criticr_jax.fit_stopper(**settings | job)["verdict"])
