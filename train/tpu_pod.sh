#!/usr/bin/env bash
# Copies this checkout to every host of a TPU slice, installs it, and runs one command there.
#
#   train/tpu_pod.sh NAME ZONE python train/embedder.py configs/critic-embed.yaml \
#       gs://bucket/pairs gs://bucket/runs/pod
#
# The slice must exist, and its service account must be able to write to the bucket.
# After a preemption, repeat the command.
set -euo pipefail
if (($# < 3)); then
    echo "usage: $0 NAME ZONE COMMAND..." >&2
    exit 2
fi
name=$1 zone=$2
shift 2

on_every_host() {
    gcloud compute tpus tpu-vm "$@" --zone="$zone" --worker=all
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
tar -C "$(dirname "$0")/.." -czf "$scratch/criticr.tgz" \
    criticr_jax configs train README.md setup.cfg pyproject.toml
on_every_host scp "$scratch/criticr.tgz" "$name:criticr.tgz"
# uv supplies a recent Python, which a TPU VM's image may lack.
on_every_host ssh "$name" --command="set -e
    mkdir -p criticr && tar -xzf criticr.tgz -C criticr && cd criticr
    python3 -m pip install --quiet --user uv
    test -d .venv || python3 -m uv venv --python 3.12 .venv
    python3 -m uv pip install --quiet --python .venv --editable '.[tpu]'"
on_every_host ssh "$name" --command="cd criticr && source .venv/bin/activate && $(printf '%q ' "$@")"
