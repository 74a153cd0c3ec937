# The Critic-R paper's Critic-Embed: Stella-400M on the 2018 Wikipedia passages.
#
#   criticr plan configs/critic-embed.yaml --corpus wiki-18.jsonl.gz --questions train.jsonl
#   criticr run configs/critic-embed.yaml --corpus wiki-18.jsonl.gz --questions train.jsonl \
#       --eval-questions dev.jsonl --out runs/paper \
#       --reasoner-url http://HOST:8000/v1 --critic-url http://HOST:8001/v1
#   criticr train --recipe configs/critic-embed.yaml --pairs pairs --out training
#
# Needs: see docs/sizing.md. The reasoner was trained on its authors' own prompt, which is in their
# repository (PeterGriffinJin/Search-R1); give it with --prompt-template.
# Gives: in the paper, mean F1 on four multi-hop sets rises from 0.447 to 0.481 with no critic.
# We have not run it, nor Stella's real weights.
extends: paper-recipe.yaml
model: NovaSearch/stella_en_400M_v5
head_width: 768
max_length: 512
# Search is exact, as in the paper, where the vectors fit on the accelerators beside served LLMs.
scann_memory_gib: 64
storage: float16

reasoner: PeterJinGo/SearchR1-nq_hotpotqa_train-qwen2.5-14b-it-em-grpo-v0.3
critic: Qwen/Qwen2.5-72B-Instruct
k: 1
refinements: 2
checkpoint_seconds: 600
