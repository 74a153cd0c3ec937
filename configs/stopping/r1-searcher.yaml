# The early-stopping paper's set-up with R1-Searcher. The commands are those of search-r1.yaml.
#
# Needs: the same, and R1-Searcher's own prompt through "Assistant: <think>", with {question} in it,
# saved as prompts/r1-searcher.txt. Its authors publish it in RUCAIBox/R1-Searcher.
# Gives: the same. It has not been run with these models.
extends: search-r1.yaml
reasoner: XXsongLALA/Qwen-2.5-7B-base-RAG-RL
protocol: r1-searcher
prompt_template: prompts/r1-searcher.txt
sampling_temperature: 0
reasoner_tokens: 512
