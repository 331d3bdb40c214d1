#!/bin/bash
# usage: sbatch [SBATCH OPTIONS] train.sbatch [OPTIONS] CONFIG.yaml [DREAMFLEET FLAGS]
#
#   --venv FOLDER        run from this virtual environment (default: the dreamfleet on PATH)
#   --apptainer IMAGE    run in Apptainer, from a .sif file
#   --pyxis IMAGE        run in Pyxis/enroot, from a .sqsh file or REGISTRY#IMAGE:TAG
#   --mount PATH         show PATH inside the container, as the current folder always is; repeat it for several
#   --max_requeues N     how often the job may come back after it was stopped (default: 20)
#   --doctor             check the nodes with `dreamfleet doctor --train`, in place of training
#
# Options given to sbatch beat the lines below:
#   sbatch --nodes 4 --gpus-per-node 8 --cpus-per-task 96 --mem 0 train.sbatch --venv .venv dog.yaml

#SBATCH --job-name=dreamfleet
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append

set -u

say() { printf '%(%F %T)T train.sbatch: %s\n' -1 "$*" >&2; }
refuse() { say "$* The usage is at the top of this script." && exit 2; }

program=dreamfleet container='' image='' mounts=("$PWD") max_requeues=20 command=(train)
while [[ ${1:-} == --* ]]; do
    case $1 in
        --doctor) command=(doctor --train) && shift && continue ;;
        --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    esac
    (($# > 1)) || refuse "$1 needs a value."
    case $1 in
        --venv) program=$2/bin/dreamfleet ;;
        --apptainer | --pyxis) container=${1#--} image=$2 ;;
        --mount) mounts+=("$(realpath -s -- "$2")") ;;
        --max_requeues | --max-requeues) max_requeues=$2 ;;
        *) refuse "There is no option $1. Flags for dreamfleet go after the config file." ;;
    esac
    shift 2
done
(($#)) || refuse "Name a config file."
[[ $max_requeues =~ ^(0|[1-9][0-9]*)$ ]] || refuse "--max_requeues needs a number."
[[ ${SLURM_JOB_ID:-} ]] || refuse "Submit this with sbatch."
[[ $container ]] || command -v "$program" >/dev/null || refuse "Cannot find $program. Give --venv or an image."

# A task that fails must not get the others killed in the middle of a save. They follow it by themselves, so one
# that is still there two minutes later is on a frozen node.
step=(srun --kill-on-bad-exit=0 --wait=120)
# Slurm 22.05 to 23.02 do not hand this down to srun.
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || step+=("--cpus-per-task=$SLURM_CPUS_PER_TASK")

# Mounts for the caches, scratch and credentials that a variable or a link puts outside $home. Another node may lack one.
outside_home() {
    local path real
    for path in "${HF_HOME:-}" "${HF_HUB_CACHE:-}" "${DREAMFLEET_WORK_DIR:-}"; do
        [[ $path != /* ]] || mkdir -p -- "$path"
    done
    for path in "$home"/{.cache,.cache/huggingface,.cache/huggingface/hub,.aws,.netrc} "${TMPDIR:-}" \
        "${DREAMFLEET_WORK_DIR:-}" "${XDG_CACHE_HOME:-}" "${HF_HOME:-}" "${HF_HUB_CACHE:-}" "${HF_TOKEN_PATH:-}" \
        "${AWS_SHARED_CREDENTIALS_FILE:-}" "${AWS_CONFIG_FILE:-}" "${AWS_WEB_IDENTITY_TOKEN_FILE:-}" "${NETRC:-}"; do
        [[ $path == /* && -e $path ]] || continue
        real=$(realpath -- "$path")
        [[ $real/ != "$(realpath -- "$home")"/* && $path != /tmp ]] || continue
        [[ $path != "$home"/* ]] || path=$real # a link in the home needs its target
        printf '%s:%s:nofail,' "$path" "$path"
    done
}

bindings=$(for path in "${mounts[@]}"; do printf '%s:%s,' "$path" "$path"; done)
case $container in
    apptainer) step+=(apptainer exec --nv --bind "${bindings%,}" --pwd "$PWD" "$image") ;;
    pyxis)
        # enroot's /tmp is in RAM, counts against --mem and is lost at a requeue, and the image has its HOME there.
        # So the job gets the node's /tmp and the user's home, with its Hub cache and logins, as under Apptainer.
        home=${HOME:-}
        [[ -d $home ]] || home=$PWD
        bindings=/tmp:/tmp,$home:$home,$(outside_home)$bindings
        # As root, every user's scratch folder in the node's /tmp would have the same name.
        step+=("--container-image=$image" "--container-mounts=${bindings%,}" "--container-workdir=$PWD"
            --no-container-remap-root env "HOME=$home")
        ;;
esac

# srun returns its tasks' highest code, so the 75 of a crashed node's peers would hide the crash's 1.
outcome_file=$PWD/.dreamfleet-$SLURM_JOB_ID.outcome
rm -f "$outcome_file"

# When the job is ended, Slurm signals the tasks itself. This shell only has to outlive their saving.
trap : TERM USR1
"${step[@]}" "$program" "${command[@]}" --config "$@" --outcome_file "$outcome_file"
code=$? cause=''
[[ ! -s $outcome_file ]] || read -r code cause <"$outcome_file"
rm -f "$outcome_file"

if ((code != 75)); then
    ((code == 0)) || say "Failed with exit code $code, and will not be requeued. $cause"
    exit "$code"
fi

# A job that is no longer RUNNING was cancelled, or is being requeued by Slurm, unless it has run out of time.
read -r state reason < <(squeue --noheader --jobs "$SLURM_JOB_ID" --states all --format '%T %r')
if [[ $state != RUNNING && $reason != TimeLimit ]]; then
    say "Slurm has ended this attempt, and decides whether there is another."
elif ((${SLURM_RESTART_COUNT:-0} >= max_requeues)); then
    say "Stopped, and requeued $max_requeues times already. Submit the same command again to continue."
else
    say "Stopped. Requeueing to continue."
    scontrol requeue "$SLURM_JOB_ID" || say "Slurm refused. Submit the same command again to continue."
fi
exit 75
