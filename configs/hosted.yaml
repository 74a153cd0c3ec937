# Any chat model behind an OpenAI-compatible API, as a ReAct agent and as its critic.
#
#   CRITICR_API_KEY=... criticr run configs/hosted.yaml --reasoner MODEL --reasoner-url https://HOST/v1 \
#       --corpus corpus.jsonl --questions train.jsonl --eval-questions dev.jsonl --out runs/hosted
#
# Needs: a key, and a CPU for the small embedder. `criticr plan` counts the calls beforehand.
# Gives: a trained all-MiniLM-L6-v2 and the systems' scores. It has run against mock servers alone.
model: sentence-transformers/all-MiniLM-L6-v2
protocol: react
concurrency: 32
