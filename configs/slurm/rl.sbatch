#!/usr/bin/env bash
# From the checkout: sbatch configs/slurm/rl.sbatch CONFIG [OPTIONS]
# Half an hour before the time limit the run saves its last finished step and stops. Submit it again to resume.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@1800
set -euo pipefail

python=${PYTHON:-.venv/bin/python}
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
start=("$python" -m ray.scripts.scripts start --block --disable-usage-stats)

# Whoever reaches a Ray port can run code there, unless the nodes share a secret.
RAY_AUTH_TOKEN=$("$python" -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN

srun --nodes=1 --ntasks=1 --nodelist="$head" "${start[@]}" --head --port=6379 --include-dashboard=false &
others=$((SLURM_NNODES - 1))
if [ "$others" -gt 0 ]; then
    srun --nodes="$others" --ntasks="$others" --exclude="$head" "${start[@]}" --address="$head:6379" &
fi
joined='import sys, ray; ray.init(sys.argv[1]); sys.exit(len(ray.nodes()) < int(sys.argv[2]))'
for _ in {1..30}; do
    "$python" -c "$joined" "$head:6379" "$SLURM_NNODES" && break
    sleep 10
done
exec "$python" train_rl.py --config "$@" --ray-address "$head:6379"
