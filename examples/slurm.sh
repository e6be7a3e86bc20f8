#!/usr/bin/env bash
# Two machines of eight GPUs. The data and the run must be on a file system that both see.
# The same script resumes the run, so submit it again until the run says that it has finished.
#SBATCH --job-name=tutee
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@60
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 --max-restarts 0 \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m tutee pretrain data/imagenet --out runs/dino --recipe dino-vit-small
