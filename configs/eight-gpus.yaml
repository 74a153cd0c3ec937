# The paper's models on one machine: a reasoner on each of cards 0 and 1, the critic over 2 to 5,
# and the retriever on 6 and 7, which also train.
#
#   infer/eight_gpus.sh criticr run configs/eight-gpus.yaml --corpus wiki-18.jsonl.gz \
#       --questions train.jsonl --eval-questions dev.jsonl --out runs/eight \
#       --prompt-template prompts/search-r1.txt
#
# Needs: eight GPUs of 80 GB, and Search-R1's prompt (see paper/common.yaml). The script starts and
# stops the servers.
# Gives: what critic-embed.yaml does. It has not been run on such a machine.
extends: critic-embed.yaml
reasoner_url: [http://127.0.0.1:8100/v1, http://127.0.0.1:8101/v1]
critic_url: http://127.0.0.1:8102/v1
concurrency: 512
driver_devices: 6,7
train_devices: 6,7
