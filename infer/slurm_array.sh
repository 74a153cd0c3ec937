#!/usr/bin/env bash
# Runs one command as each task of a job array, and queues a task again if it ran out of time.
# Number the tasks from 0. Run `infer/vllm.sh gpu` once first, so that they do not all install it.
#
#   source .venv/bin/activate
#   sbatch --array 0-15 infer/slurm_array.sh infer/eight_gpus.sh \
#       python infer/collect.py configs/eight-gpus.yaml index trajectories train.jsonl
#
#SBATCH --job-name=criticr-collect
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=TERM@60
#SBATCH --requeue
#SBATCH --open-mode=append
exec "$SLURM_SUBMIT_DIR/train/slurm.sh" "$@"
