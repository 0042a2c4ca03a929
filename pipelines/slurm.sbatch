#!/usr/bin/env bash
# One process for each GPU, over any number of nodes. Its arguments are those of `gpuvae run`:
#
#     sbatch pipelines/slurm.sbatch DATA --out OUT --target age
#
# DATA and OUT must be on a file system that every node shares.
# A job that is requeued, or submitted again, resumes where it stopped.
#SBATCH --job-name=gpuvae
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=5
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# Jobs that share a node need different ports. This range is below Linux's ephemeral ports.
port=$((20000 + SLURM_JOB_ID % 10000))
export OMP_NUM_THREADS=4
# In Slurm 22.05 to 23.11, srun does not inherit this from sbatch.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-endpoint "$head_node:$port" --rdzv-id "$SLURM_JOB_ID" \
  -m gpuvae run "$@"
