"""Unusable GPUs, Slurm's cores, small shared memory and loss scaling, all without a GPU."""

import os
from types import SimpleNamespace

import pytest
import torch
from helpers import RGB

from mmseg_diff import apis
from mmseg_diff.engine import hardware
from mmseg_diff.engine.faults import FaultHook
from mmseg_diff.errors import InputError


def test_a_gpu_that_torch_cannot_use_stops_the_run(tmp_path, training_artifacts, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 470.57'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(InputError, match=r"Tesla T4 with driver 470\.57.*pip install"):
        apis.train(training_artifacts.config, tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hardware.check_gpus()


def test_a_gpu_older_than_torchs_kernels_is_refused(monkeypatch):
    return_values = dict(is_available=True, device_count=1, get_device_name="Tesla V100")
    return_values |= dict(
        get_arch_list=["sm_75", "sm_90a", "compute_120"], get_device_capability=(7, 0)
    )
    for name in return_values:
        monkeypatch.setattr(torch.cuda, name, lambda name=name: return_values[name])
    with pytest.raises(InputError, match=r"compute capability 7\.0.*cu126"):
        hardware.check_gpus()
    return_values["get_device_capability"] = (8, 6)
    hardware.check_gpus()


@pytest.mark.parametrize(
    "free_megabytes, window_size, expected",
    [(64, 256, 0), (256, 256, 3), (9999, 256, 8), (9999, None, 0)],
)
def test_workers_fit_in_shared_memory(monkeypatch, free_megabytes, window_size, expected):
    """A batch of 8 crops with height and labels takes 12 MB."""
    monkeypatch.setattr(hardware, "count_rank_cores", lambda: 16)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free_megabytes << 20))
    loader_config = dict(batch_size=8, dataset=dict(bands=RGB, window_size=window_size))
    assert hardware.choose_worker_count(loader_config) == expected


def test_loss_scaling_tolerates_overflows_but_not_divergence():
    optim_wrapper = SimpleNamespace(loss_scaler=torch.amp.GradScaler("cpu"))
    hook, runner = FaultHook(), SimpleNamespace(optim_wrapper=optim_wrapper, iter=0)

    def report_losses(values):
        for value in values:
            hook.after_train_iter(runner, 0, outputs={"loss": torch.tensor(value)})

    report_losses([torch.inf, torch.nan, 1.0] * 30)
    with pytest.raises(InputError, match="loss is not finite"):
        report_losses([torch.nan] * 30)
