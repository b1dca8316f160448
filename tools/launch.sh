#!/usr/bin/env bash
# Usage: launch.sh RANKS SCRIPT [ARGUMENTS...]
# Starts RANKS processes on this node. Reads NNODES, NODE_RANK, MASTER_ADDR and PORT as mmseg does.
set -euo pipefail

tools=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$tools/environment.sh"
count_cores='from mmseg_diff.cores import count_rank_cores; print(count_rank_cores())'
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$(LOCAL_WORLD_SIZE=$1 "$python" -c "$count_cores")}
export MKL_NUM_THREADS=${MKL_NUM_THREADS:-$OMP_NUM_THREADS}

exec "$python" "$tools/launch.py" \
    --nnodes="${NNODES:-1}" \
    --node_rank="${NODE_RANK:-0}" \
    --master_addr="${MASTER_ADDR:-127.0.0.1}" \
    --master_port="${PORT:-29500}" \
    --nproc_per_node="$1" \
    "$tools/$2" --launcher pytorch "${@:3}"
