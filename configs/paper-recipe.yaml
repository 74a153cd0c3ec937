# How the Critic-R paper mines and trains, for any model and agent.
#
#   criticr run configs/paper-recipe.yaml --corpus corpus.jsonl --questions train.jsonl \
#       --eval-questions dev.jsonl --reasoner builtin --out runs/paper-recipe
#
# Needs: what the model and the agent need.
# Gives: a model from the critic's verdicts on correctly answered questions alone. docs/results.md
# sets it beside the default.
model: sentence-transformers/all-MiniLM-L6-v2

correct: em
index_negatives: 0
answer_depth: 0

epochs: 5
batch_size: 128
learning_rate: 2.0e-5
weight_decay: 0.01
temperature: 0.02
oversample: 4
# The paper mines every question, and always uses the trained model.
select: false
