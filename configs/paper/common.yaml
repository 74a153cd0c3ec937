# What the recipes in this folder share: the Critic-R paper's models, and its seven data sets.
#
#   criticr run configs/paper/RECIPE.yaml --corpus wiki-18.jsonl.gz --out runs/paper \
#       --driver-python .venv-vllm/bin/python
#
# Needs: eight GPUs of 80 GB, and vLLM in an environment of its own (docs/llms.md); FlashRAG's
# downloads of the data sets in data/; and Search-R1's own prompt, with {question} in it, saved as
# prompts/search-r1.txt. Its authors publish it in infer.py of PeterGriffinJin/Search-R1; the paper's
# version, which also asks for feedback, is in search-r1/inference_time_scaling of zarif98sjs/Critic-R.
# Give every recipe the same --out: each reuses the others' indexes, model and arms, and replaces
# results.json and report.html. None has been run with these models.
extends: ../critic-embed.yaml
protocol: critic-r
prompt_template: prompts/search-r1.txt

# Our choice of training questions.
questions: [data/hotpotqa/train.jsonl, data/musique/train.jsonl]
eval_questions:
  - data/hotpotqa/dev.jsonl
  - data/2wikimultihopqa/dev.jsonl
  - data/musique/dev.jsonl
  - data/bamboogle/test.jsonl
  - data/nq/test.jsonl
  - data/triviaqa/test.jsonl
  - data/popqa/test.jsonl

# Each arm starts its own engines. Indexing and training take all eight cards in between.
reasoner_devices: 0,1
critic_devices: 2,3,4,5
driver_devices: 6,7
retriever_device: accelerator
