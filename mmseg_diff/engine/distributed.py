"""Distributed training, with or without GPUs."""

import atexit
import os
import subprocess
import time
import warnings
from datetime import timedelta
from typing import Any

import torch
from mmengine.model import (
    BaseTTAModel,
    MMDistributedDataParallel,
    is_model_wrapper,
    revert_sync_batchnorm,
)
from mmengine.optim import OptimWrapper
from mmengine.registry import MODEL_WRAPPERS
from torch import Tensor, nn

from mmseg_diff.errors import InputError
from mmseg_diff.models.segmentors.scene import SceneSegmentor


@MODEL_WRAPPERS.register_module()
class SceneDataParallel(MMDistributedDataParallel):
    """Calls the model's own ``train_step``, which mmengine's wrapper silently bypasses."""

    def __init__(self, module: nn.Module, device_ids: list[int] | None = None, **options: Any):
        if not torch.cuda.is_available():
            module, device_ids = revert_sync_batchnorm(module), None
        # Broadcasts in the forward pass hang when ranks make different numbers of passes.
        # SceneHook broadcasts the buffers before validation.
        with warnings.catch_warnings():
            # The option is deprecated, but torch 2.11 lacks its replacement.
            warnings.filterwarnings("ignore", "`broadcast_buffers`")
            super().__init__(
                module, device_ids=device_ids, **{"broadcast_buffers": False, **options}
            )

    def train_step(self, data: dict[str, Any], optim_wrapper: OptimWrapper) -> dict[str, Tensor]:
        if isinstance(self.module, SceneSegmentor):
            return self.module.train_step(data, optim_wrapper, wrapper=self)
        return super().train_step(data, optim_wrapper)


def unwrap_model(model: Any) -> Any:
    """Return the model inside its DDP and test-time augmentation wrappers."""
    is_wrapper = is_model_wrapper(model) or isinstance(model, BaseTTAModel)
    return unwrap_model(model.module) if is_wrapper else model


def start_cpu_group(launcher: str, timeout: timedelta | None = None) -> None:
    """Join a gloo process group. mmengine's ``init_dist`` fails without a GPU."""
    if launcher == "mpi":
        raise InputError("The mpi launcher needs GPUs. Without them, use tools/dist_train.sh.")
    if launcher == "slurm":
        os.environ["RANK"] = os.environ["SLURM_PROCID"]
        os.environ["WORLD_SIZE"] = os.environ["SLURM_NTASKS"]
        os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
        os.environ.setdefault("MASTER_PORT", "29500")
        if "MASTER_ADDR" not in os.environ:
            command = ["scontrol", "show", "hostname", os.environ["SLURM_NODELIST"]]
            os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    torch.distributed.init_process_group("gloo", timeout=timeout)
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    # A gloo thread that waits for the GIL during interpreter shutdown aborts the process.
    time.sleep(0.2)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
