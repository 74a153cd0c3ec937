# The whole loop on your own files, with the built-in agent.
#
#   criticr run configs/builtin.yaml --corpus corpus.jsonl --questions train.jsonl \
#       --eval-questions dev.jsonl --out runs/builtin
#
# Needs: a CPU and 4 GiB of memory.
# Gives: a trained all-MiniLM-L6-v2 and the systems' scores; docs/results.md has an example.
model: sentence-transformers/all-MiniLM-L6-v2
reasoner: builtin
