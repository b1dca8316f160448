"""The CPU cores that a process may use. This module does not import torch."""

import os
from contextlib import suppress
from math import ceil, inf
from pathlib import Path

_CGROUP_LIST_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def count_rank_cores() -> int:
    """Return this rank's share of the cores within CPU affinity, cgroup quota and Slurm's job."""
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    quota = _read_cpu_quota()
    allocated_count = int(os.environ.get("SLURM_CPUS_ON_NODE", core_count))
    if "LOCAL_WORLD_SIZE" in os.environ:  # torchrun's ranks share one affinity mask and one quota.
        return max(ceil(min(core_count, quota, allocated_count)) // count_local_ranks(), 1)
    # srun may have given each task its own mask, which must not be divided again.
    rank_core_count = (
        os.environ.get("SLURM_CPUS_PER_TASK") or allocated_count // count_local_ranks()
    )
    return max(ceil(min(core_count, quota, int(rank_core_count))), 1)


def count_local_ranks() -> int:
    task_count = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    node_count = int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    return int(os.environ.get("LOCAL_WORLD_SIZE", -(-task_count // node_count)))


def _read_cpu_quota() -> float:
    """Return the lowest quota, in cores, of this process's cgroup and its ancestors."""
    quotas = [inf]
    with suppress(OSError):
        for line in _CGROUP_LIST_PATH.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                root, file_names = _CGROUP_ROOT, ["cpu.max"]  # cgroup v2
            elif "cpu" in controllers.split(","):
                root, file_names = _CGROUP_ROOT / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            group_path = Path(group.lstrip("/"))
            # A container may list the host's path for the group that it has mounted at the root.
            for path in (group_path, *group_path.parents):
                with suppress(OSError, ValueError):
                    text = " ".join((root / path / name).read_text() for name in file_names)
                    quota, period = map(int, text.split())
                    if quota > 0:  # No quota is -1 in v1, and "max" in v2.
                        quotas.append(quota / period)
    return min(quotas)
