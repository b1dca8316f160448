"""The settings with which an mmseg config trains as a baseline on scene data."""

import logging
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmseg_diff import config_path
from mmseg_diff.models.pretrained import list_weight_sources
from mmseg_diff.zoo import read_stock_config, stock_model

logger = logging.getLogger(__name__)


def build_baseline_settings(path: Path, window_size: Any) -> dict[str, Any]:
    """Return the top-level config keys that the mmseg config at ``path`` contributes.

    The caller sets ``model.bands`` and ``model.decode_head.num_classes``. A config without an
    ``optim_wrapper`` gets the optimiser and schedule of the shipped baselines.
    """
    stock_config, model = read_stock_config(path), stock_model(path)
    if model["backbone"]["type"] in ("BEiT", "MAE"):
        model["backbone"]["img_size"] = window_size
    schedule_name = "fine_tune" if list_weight_sources(model) else "from_scratch"
    defaults = Config.fromfile(config_path(f"_base_/schedules/{schedule_name}.py")).to_dict()
    optim_wrapper, param_scheduler = defaults["optim_wrapper"], defaults["param_scheduler"]
    if stock_config.get("optim_wrapper"):
        optim_wrapper = _remove_loss_scaling(stock_config["optim_wrapper"])
        param_scheduler = _stretch_schedule(stock_config, path) or param_scheduler
    imports = (stock_config.get("custom_imports") or {}).get("imports") or []
    imports = [imports] if isinstance(imports, str) else imports
    return {
        "custom_imports": {"imports": list(dict.fromkeys(["mmseg_diff.plugin", *imports]))},
        "model": model,
        "optim_wrapper": optim_wrapper,
        "param_scheduler": param_scheduler,
        **{key: stock_config[key] for key in ("find_unused_parameters",) if key in stock_config},
    }


def _remove_loss_scaling(optim_wrapper: dict[str, Any]) -> dict[str, Any]:
    """``AmpOptimWrapper`` requires a GPU. ``model.tuned`` and ``--amp`` select the precision."""
    if optim_wrapper.get("type", "AmpOptimWrapper") != "AmpOptimWrapper":
        return optim_wrapper
    amp_keys = ("loss_scale", "dtype", "use_fsdp")
    settings = {key: value for key, value in optim_wrapper.items() if key not in amp_keys}
    return {**settings, "type": "OptimWrapper"}


def _stretch_schedule(stock_config: dict[str, Any], path: Path) -> dict[str, Any] | None:
    schedulers = stock_config.get("param_scheduler") or []
    schedulers = [schedulers] if isinstance(schedulers, dict) else list(schedulers)
    reference_iters = (stock_config.get("train_cfg") or {}).get("max_iters")
    if not reference_iters or any(scheduler.get("by_epoch", True) for scheduler in schedulers):
        logger.warning("%s has no schedule in iterations, so it gets WarmupCosineLR.", path)
        return None
    return {
        "type": "StretchedLR",
        "by_epoch": False,
        "reference_iters": reference_iters,
        "schedulers": schedulers,
    }
