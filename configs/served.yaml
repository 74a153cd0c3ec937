# A Search-R1 reasoner and a Qwen2.5 critic behind two vLLM servers, training E5.
#
#   CUDA_VISIBLE_DEVICES=0 vllm serve PeterJinGo/SearchR1-nq_hotpotqa_train-qwen2.5-7b-it-em-grpo-v0.3
#   CUDA_VISIBLE_DEVICES=1 vllm serve Qwen/Qwen2.5-14B-Instruct --port 8001
#   criticr run configs/served.yaml --corpus corpus.jsonl --questions train.jsonl \
#       --eval-questions dev.jsonl --out runs/served
#
# Needs: three GPUs. The reasoner was trained on its authors' own prompt, which is in their
# repository (PeterGriffinJin/Search-R1); give it with --prompt-template.
# Gives: a trained E5 and the systems' scores. It has not been run with these models.
model: intfloat/e5-base-v2
query_prompt: "query: "
passage_prompt: "passage: "
# E5's similarities lie close together.
temperature: 0.02
reasoner: PeterJinGo/SearchR1-nq_hotpotqa_train-qwen2.5-7b-it-em-grpo-v0.3
reasoner_url: http://localhost:8000/v1
critic: Qwen/Qwen2.5-14B-Instruct
critic_url: http://localhost:8001/v1
driver_devices: "2"
train_devices: "2"
