"""Answers each line of standard input with the recipe's agent.

python infer/ask.py configs/eight-gpus.yaml INDEX
"""

import argparse
import sys

import criticr_jax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recipe")
parser.add_argument("index", help="A folder that index wrote, or the URL of a /retrieve server.")
job = parser.parse_args()

settings = criticr_jax.read_recipe(job.recipe, "Agent") | {"model": None}
with criticr_jax.Agent(retriever=job.index, **settings) as agent:
    for line in filter(str.strip, sys.stdin):
        print(agent.ask(line).answer, flush=True)
