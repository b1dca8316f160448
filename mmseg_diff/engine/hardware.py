"""The GPUs and the data workers that a rank can use."""

import os
import shutil
import subprocess
from math import prod
from pathlib import Path
from typing import Any

import torch

from mmseg_diff.cores import count_local_ranks, count_rank_cores
from mmseg_diff.errors import InputError, InstallationError

_MAX_WORKERS = 8
_BATCHES_PER_WORKER = 3  # A worker prefetches two batches while the main process reads a third.
_SHARED_MEMORY_PATH = Path("/dev/shm")
_HIDDEN_GPU_VALUES = ("", "-1", "NoDevFiles")  # The last is Slurm's, in a job without GPUs.


def check_gpus() -> None:
    """Raise if the machine has a GPU that torch cannot use, or fewer GPUs than ranks."""
    if fault := describe_unusable_gpu():
        raise InstallationError(fault)
    gpu_count, rank_count = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if 0 < gpu_count < rank_count:
        raise InputError(f"{rank_count} ranks share {gpu_count} GPUs. Start one rank for each GPU.")


def describe_unusable_gpu() -> str | None:
    """Return the cause and the remedy if the machine has a GPU that torch cannot use."""
    if not torch.cuda.is_available():
        if gpu_names := _list_nvidia_gpus():
            build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
            return _format_gpu_fault(gpu_names[0], f"it was built for {build}", "auto")
        return None
    capabilities = [
        int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if "sm_" in name
    ]
    if capabilities:  # A ROCm build lists none.
        major, minor = torch.cuda.get_device_capability()
        if 10 * major + minor < min(capabilities):
            cause = f"it has no kernels for compute capability {major}.{minor}"
            return _format_gpu_fault(torch.cuda.get_device_name(), cause, "cu126")
    return None


def _list_nvidia_gpus() -> list[str]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _HIDDEN_GPU_VALUES or not shutil.which(
        "nvidia-smi"
    ):
        return []
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True)
    lines = result.stdout.splitlines() if result.returncode == 0 else []
    return [line.replace(", ", " with driver ") for line in lines]


def _format_gpu_fault(gpu_name: str, cause: str, backend: str) -> str:
    return (
        f"torch {torch.__version__} cannot use the {gpu_name}: {cause}. Install another build: "
        "pip install uv && python -m uv pip install --reinstall-package torch --reinstall-package "
        f"torchvision torch torchvision --torch-backend={backend}\n"
        'To run on the CPU instead, set CUDA_VISIBLE_DEVICES="".'
    )


def choose_worker_count(loader_config: dict[str, Any]) -> int:
    """Return how many processes should load data for a GPU.

    Workers pass batches through shared memory, which is 64 MB in a default container. Whole scenes
    therefore get no worker, and crops as many as fit in half of the free shared memory.
    """
    dataset = loader_config["dataset"]
    if (window_size := dataset.get("window_size")) is None:
        return 0
    worker_count = min(count_rank_cores() - 1, _MAX_WORKERS)
    if _SHARED_MEMORY_PATH.is_dir():
        pixel_count = window_size**2 if isinstance(window_size, int) else prod(window_size)
        pixel_bytes = 4 * (len(dataset["bands"]["mean"]) + 1) + 8  # Bands, height and int64 label.
        batch_bytes = loader_config.get("batch_size", 1) * pixel_count * pixel_bytes
        available_bytes = shutil.disk_usage(_SHARED_MEMORY_PATH).free // 2 // count_local_ranks()
        worker_count = min(worker_count, available_bytes // (_BATCHES_PER_WORKER * batch_bytes))
    return worker_count
