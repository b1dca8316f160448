"""Training and testing from a config."""

import os
from itertools import count
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from mmseg_diff.engine.configuration import load_config
from mmseg_diff.engine.runner import SceneRunner
from mmseg_diff.engine.work_directory import choose_work_directory
from mmseg_diff.errors import FileError
from mmseg_diff.files import PathLike
from mmseg_diff.process import preserve_process_settings

_RUN_COUNTER = count()


def _load_run_config(
    config: PathLike, work_dir: PathLike | None, options: dict[str, Any] | None, launcher: str
) -> Config:
    cfg = load_config(config, options)
    cfg.work_dir = str(work_dir or cfg.get("work_dir") or choose_work_directory(Path(config)))
    # mmengine shares the logger and visualiser of runs with one name, even across work directories.
    cfg.setdefault("experiment_name", f"{Path(config).stem}_{next(_RUN_COUNTER)}")
    if cfg.get("visualizer"):
        cfg.visualizer.name = cfg.experiment_name
    cfg.launcher = "pytorch" if launcher == "none" and "LOCAL_RANK" in os.environ else launcher
    return cfg


@preserve_process_settings()
def train(
    config: PathLike,
    work_dir: PathLike | None = None,
    resume: bool = False,
    cfg_options: dict[str, Any] | None = None,
    launcher: str = "none",
    amp: bool = False,
) -> Path:
    """Train, validate, and return the path of ``model.pth``.

    Args:
        amp: mmseg's switch for float16 with loss scaling, which helps only GPUs without bf16.
    """
    cfg = _load_run_config(config, work_dir, cfg_options, launcher)
    cfg.resume = resume or cfg.get("resume", False)
    if amp and torch.cuda.is_available():
        cfg.optim_wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")
    SceneRunner.from_cfg(cfg, cfg_options).train()
    return Path(cfg.work_dir) / "model.pth"


@preserve_process_settings()
def test(
    config: PathLike,
    checkpoint: PathLike,
    work_dir: PathLike | None = None,
    tta: bool = False,
    out: PathLike | None = None,
    show_dir: PathLike | None = None,
    show: bool = False,
    wait_time: float = 2.0,
    cfg_options: dict[str, Any] | None = None,
    launcher: str = "none",
    overwrite: bool = False,
) -> dict[str, float]:
    """Score a checkpoint on the test scenes, and return the summary scores in percent.

    Args:
        tta: Average over the scene and its two flips.
        out, show_dir: Directories for the predictions and for their visualisations.
        overwrite: Replace files there that no test wrote. An input is never replaced.
    """
    cfg = _load_run_config(config, work_dir, cfg_options, launcher)
    if "test_dataloader" not in cfg:
        raise FileError(config, "has no test data. Pass the config of a segmentation model.")
    cfg.update(load_from=str(checkpoint), resume=False, overwrite=overwrite or cfg.get("overwrite"))
    cfg.update(train_dataloader=None, train_cfg=None, optim_wrapper=None, param_scheduler=None)
    if show or show_dir:
        cfg.default_hooks.visualization.update(draw=True, show=show, wait_time=wait_time)
    if show_dir:
        cfg.show_dir = str(show_dir)
    if tta:
        cfg.test_dataloader.dataset.pipeline = cfg.tta_pipeline
        cfg.model = {**cfg.tta_model, "module": cfg.model}
    if out:
        cfg.test_evaluator.update(output_dir=str(out))
    return SceneRunner.from_cfg(cfg, cfg_options).test()
