# The whole loop on one GPU, which the offline vLLM engine and training use in turn.
#
#   criticr run configs/one-gpu.yaml --corpus corpus.jsonl --questions train.jsonl \
#       --eval-questions dev.jsonl --out runs/one-gpu --driver-python .venv-vllm/bin/python
#
# Needs: one GPU of 24 GB or more, and vLLM in an environment of its own (docs/llms.md).
# `criticr plan` gives the host memory and disk for your corpus.
# Gives: a trained Qwen3-Embedding-0.6B and the systems' scores. It has not been run with
# these models.
model: Qwen/Qwen3-Embedding-0.6B
max_length: 512
# The default rate was chosen on a far smaller model.
learning_rate: 2.0e-5
# The engine has the GPU while questions are collected, so a large corpus gets ScaNN.
scann_memory_gib: 16

reasoner: Qwen/Qwen2.5-7B-Instruct
checkpoint_seconds: 600
