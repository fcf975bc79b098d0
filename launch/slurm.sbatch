#!/usr/bin/env bash
# A Slurm job, submitted from an activated venv on a shared file system:
#
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 launch/slurm.sbatch train.py --epochs 3
#
#SBATCH --job-name=bytesched
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
# Five minutes before the time limit, tell the launcher alone (B:). It tells every rank's handler.
#SBATCH --signal=B:USR1@300
set -euo pipefail

# mpirun takes the hosts from the allocation. Without `exec`, the shell would keep the signal.
exec bytesched run -np "$SLURM_NTASKS" python "$@"
