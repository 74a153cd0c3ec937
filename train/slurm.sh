#!/usr/bin/env bash
# Runs one command on every node, and queues it again if it stopped for lack of time.
#
#   source .venv/bin/activate
#   sbatch --nodes 4 train/slurm.sh python train/embedder.py configs/critic-embed.yaml pairs runs/pod
#
#SBATCH --job-name=criticr
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

srun --label --cpu-bind=none --kill-on-bad-exit=1 "$@"
status=$?
# 143 is the status after SIGTERM, once the checkpoint is saved.
if ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
