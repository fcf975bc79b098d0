#!/usr/bin/env bash
# Plain mpirun with a hostfile, from an activated venv:
#
#   launch/mpirun.sh launch/hostfile 4 train.py --epochs 3
#
# Every host needs the venv and this folder at the same paths, and ssh without a password.
# Unlike `bytesched run`, mpirun sets no RANK or MASTER_ADDR, so take the rank from
# bytesched.rank(), and it leaves no time to save after SIGTERM.
set -euo pipefail
hostfile=$1 ranks=$2
shift 2
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} # a host's cores, over its ranks

if [[ $(mpirun --version) == *"Open MPI"* ]]; then
  # Open MPI spells slots its own way, pins ranks to one core, and forwards only named variables.
  options=(--host "$(sed 's/#.*//' "$hostfile" | xargs | tr ' ' ,)" --bind-to none -x OMP_NUM_THREADS)
else
  options=(-f "$hostfile")
fi
exec mpirun "${options[@]}" -np "$ranks" "$(command -v python)" "$@"
