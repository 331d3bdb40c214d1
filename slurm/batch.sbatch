#!/bin/bash
# usage: sbatch [SBATCH OPTIONS] batch.sbatch [OPTIONS] RUNS [DREAMFLEET FLAGS]
#
#   --venv FOLDER        run from this virtual environment (default: the dreamfleet on PATH)
#   --apptainer IMAGE    run in Apptainer, from a .sif file
#   --mount PATH         show PATH inside the container, as the current folder always is; repeat it for several
#   --max_requeues N     how often each task may come back after it was stopped or killed (default: 20)
#
# Each task of the array takes runs until none is left. Options given to sbatch beat the lines below:
#   sbatch --array 1-16 batch.sbatch --venv .venv runs.yaml

#SBATCH --job-name=dreamfleet-batch
#SBATCH --array=1-4
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --output=%x-%A_%a.log
#SBATCH --open-mode=append

set -u

say() { printf '%(%F %T)T batch.sbatch: %s\n' -1 "$*" >&2; }
refuse() { say "$* The usage is at the top of this script." && exit 2; }

program=dreamfleet image='' bindings=$PWD max_requeues=20
while [[ ${1:-} == --* ]]; do
    [[ $1 != *=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    (($# > 1)) || refuse "$1 needs a value."
    case $1 in
        --venv) program=$2/bin/dreamfleet ;;
        --apptainer) image=$2 ;;
        --mount) bindings+=,$(realpath -s -- "$2") ;;
        --max_requeues | --max-requeues) max_requeues=$2 ;;
        *) refuse "There is no option $1. Flags for dreamfleet go after the file of runs." ;;
    esac
    shift 2
done
(($#)) || refuse "Name a file of runs, or a folder or s3:// prefix of config files."
[[ $max_requeues =~ ^(0|[1-9][0-9]*)$ ]] || refuse "--max_requeues needs a number."
[[ ${SLURM_JOB_ID:-} ]] || refuse "Submit this with sbatch."
[[ $image ]] || command -v "$program" >/dev/null || refuse "Cannot find $program. Give --venv or an image."

step=(srun)
# Slurm 22.05 to 23.02 do not hand this down to srun.
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || step+=("--cpus-per-task=$SLURM_CPUS_PER_TASK")
[[ -z $image ]] || step+=(apptainer exec --nv --bind "$bindings" --pwd "$PWD" "$image")

# When the job is ended, Slurm signals the task itself. This shell only has to outlive its saving.
trap : TERM USR1
"${step[@]}" "$program" batch "$@"
code=$?
((code == 75 || code > 128)) || exit "$code"

# One task's SLURM_JOB_ID is also the name of the whole array.
task=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || task=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

# A task that is no longer RUNNING was cancelled, or is being requeued by Slurm, unless it has run out of time.
read -r state reason < <(squeue --noheader --jobs "$task" --states all --format '%T %r')
if [[ $state != RUNNING && $reason != TimeLimit ]]; then
    say "Slurm has ended this attempt, and decides whether there is another."
elif ((${SLURM_RESTART_COUNT:-0} >= max_requeues)); then
    say "Stopped, and requeued $max_requeues times already. Submit the same command again to continue."
else
    say "Stopped. Requeueing to continue."
    scontrol requeue "$task" || say "Slurm refused. Submit the same command again to continue."
fi
exit 75
