# The early-stopping paper's set-up with Search-R1: E5's top 3, at most 10 turns, and no critic.
#
#   recipe="--recipe configs/stopping/search-r1.yaml"
#   criticr index $recipe --corpus wiki-18.jsonl.gz --out index
#   for split in train dev; do
#     criticr collect $recipe --questions data/{hotpotqa,2wikimultihopqa,musique}/$split.jsonl \
#         --index index --out probed/$split
#   done
#   criticr fit-stopper $recipe --trajectories probed/train --eval-trajectories probed/dev \
#       --index index --out stopper
#
# Needs: a GPU of 80 GB with vLLM, or --reasoner-url (docs/llms.md); FlashRAG's downloads of the data
# sets in data/; and Search-R1's own prompt, with {question} in it, saved as prompts/search-r1.txt.
# Its authors publish it in infer.py of PeterGriffinJin/Search-R1.
# Gives: the paper's rule with its thresholds, and a report that sets every other rule beside it. For
# a rule with a guarantee, remove the last two lines. It has not been run with these models.
model: intfloat/e5-base-v2
query_prompt: "query: "
passage_prompt: "passage: "
reasoner: PeterJinGo/SearchR1-nq_hotpotqa_train-qwen2.5-7b-em-ppo
protocol: search-r1
prompt_template: prompts/search-r1.txt
sampling_temperature: 0.7
reasoner_tokens: 1024
critic: none
k: 3
max_searches: 10
probe: true
window: 3
rule: paper
thresholds: [0.3, 0.2]
