#!/usr/bin/env bash
# Trains until the run is finished, however often the job is stopped. Adapt the resources, then:
#
#     sbatch configs/train.sbatch RUN_DIRECTORY DATA [train's flags]
#
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

out=$1
shift
# The ranks get these signals too, and the script has to outlive them. SIGTERM means scancel, or a pre-emption that
# SLURM requeues by itself.
ended=
trap 'ended=yes' TERM
trap true USR1
rm -f "$out/requeue"
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # some versions of srun do not inherit it
srun --kill-on-bad-exit "${PYTHON:-python}" -m detection train "$@" --out "$out" --resume
status=$?
# A file requests the requeue, because launchers such as torchrun hide the exit status of their ranks.
if [ -e "$out/requeue" ] && [ -z "$ended" ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
