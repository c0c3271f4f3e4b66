#!/usr/bin/env bash
# From the checkout, on a file system that all nodes share: sbatch configs/slurm/sft.sbatch CONFIG [OPTIONS]
# Ten minutes before the time limit the run saves and stops. Submit it again to resume.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun bash -c 'exec "$@" --node-rank "$SLURM_NODEID"' - \
    "${PYTHON:-.venv/bin/python}" train_sft.py --nnodes "$SLURM_NNODES" --master-addr "$head" --config "$@"
