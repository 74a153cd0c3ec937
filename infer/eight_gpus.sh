#!/usr/bin/env bash
# Starts the servers of configs/eight-gpus.yaml, runs one command on the other two cards once they
# answer, and stops them. Set REASONER and CRITIC if the command names other models.
#
#   infer/eight_gpus.sh python infer/collect.py configs/eight-gpus.yaml index out train.jsonl
set -euo pipefail
reasoner=${REASONER:-PeterJinGo/SearchR1-nq_hotpotqa_train-qwen2.5-14b-it-em-grpo-v0.3}
critic=${CRITIC:-Qwen/Qwen2.5-72B-Instruct}
port=${FIRST_PORT:-8100}
vllm=$(dirname "$0")/vllm.sh
"$vllm" gpu

servers=()
trap 'kill "${servers[@]}" 2>/dev/null || true; wait' EXIT
trap 'exit 143' TERM
serve() {
    "$vllm" gpu "$1" $((port + ${#servers[@]})) "$2" >&2 &
    servers+=($!)
}
serve 0 "$reasoner"
serve 1 "$reasoner"
serve 2,3,4,5 "$critic"

for number in "${!servers[@]}"; do
    until curl --silent --fail --noproxy '*' --output /dev/null "http://127.0.0.1:$((port + number))/health"; do
        if ! kill -0 "${servers[number]}" 2>/dev/null; then
            echo "The server for port $((port + number)) has ended; its error is above." >&2
            exit 1
        fi
        sleep 1
    done
done
# A scheduler signals the command too. Outlive it, so that it can save its work.
trap : TERM
CUDA_VISIBLE_DEVICES=6,7 "$@"
