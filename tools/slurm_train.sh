#!/usr/bin/env bash
# Reads GPUS, GPUS_PER_NODE, CPUS_PER_TASK and SRUN_ARGS as mmseg does, and PORT.
set -euo pipefail

usage="Usage: slurm_train.sh PARTITION JOB_NAME CONFIG [ARGUMENTS OF train.py]"
config=${3:?$usage}
tools=$(cd "$(dirname "$0")" && pwd)
source "$tools/environment.sh"
# Inside an allocation, the defaults are its GPUs and cores.
per_node=${GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:-4}}
gpus=${GPUS:-$((${SLURM_JOB_NUM_NODES:-0} ? ${SLURM_JOB_NUM_NODES:-0} * per_node : 4))}
cpus=${CPUS_PER_TASK:-$((${SLURM_CPUS_ON_NODE:-5 * per_node} / per_node))}
read -ra srun_args <<<"${SRUN_ARGS:-}"
export MASTER_PORT=${MASTER_PORT:-${PORT:-29500}}

exec srun -p "$1" \
    --job-name="$2" \
    --gres="gpu:$per_node" \
    --ntasks="$gpus" \
    --ntasks-per-node="$per_node" \
    --cpus-per-task="$((cpus > 0 ? cpus : 1))" \
    --kill-on-bad-exit=1 \
    ${srun_args[@]+"${srun_args[@]}"} \
    "$python" -u "$tools/train.py" "$config" --launcher=slurm "${@:4}"
