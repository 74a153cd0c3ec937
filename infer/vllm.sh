#!/usr/bin/env bash
# Serves a model with vLLM on loopback, split over the given GPUs or over a TPU host's chips. The
# first time, it installs vLLM in an environment of its own, since vLLM pins its dependencies.
#
#   infer/vllm.sh gpu 2,3,4,5 8102 Qwen/Qwen2.5-72B-Instruct [VLLM_FLAGS...]   # these cards
#   infer/vllm.sh tpu 8 8100 Qwen/Qwen2.5-14B-Instruct [VLLM_FLAGS...]         # this many chips
#   infer/vllm.sh gpu                                                          # only installs
#
# For other machines to reach it, add --host 0.0.0.0 and set VLLM_API_KEY.
set -euo pipefail
if [[ ${1:-} != [gt]pu ]] || (($# == 2 || $# == 3)); then
    echo "usage: $0 gpu|tpu [DEVICES PORT MODEL [VLLM_FLAGS...]]" >&2
    exit 2
fi
[[ $1 == gpu ]] && package=vllm || package=vllm-tpu

environment=${VLLM_ENVIRONMENT:-.venv-$package}
if [[ ! -x $environment/bin/vllm ]]; then
    # uv supplies a recent Python, which a machine's image may lack.
    python3 -m venv "$environment-uv"
    "$environment-uv/bin/pip" install --quiet uv
    test -d "$environment" || "$environment-uv/bin/uv" venv --python 3.12 "$environment"
    "$environment-uv/bin/uv" pip install --python "$environment" "$package"
fi
(($# > 1)) || exit 0

size=$2 port=$3 model=$4
if [[ $1 == gpu ]]; then
    IFS=, read -ra cards <<<"$2"
    export CUDA_VISIBLE_DEVICES=$2
    size=${#cards[@]}
fi
shift 4
exec "$environment/bin/vllm" serve "$model" --host 127.0.0.1 --port "$port" \
    --tensor-parallel-size "$size" --max-model-len 8192 --enable-prefix-caching "$@"
