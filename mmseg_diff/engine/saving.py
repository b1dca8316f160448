"""What a checkpoint holds beside its tensors: a record, and no object or local path."""

import io
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import master_only
from mmengine.runner import Runner

from mmseg_diff.checkpoints import FORMAT, SCORES_KEY, read_checkpoint
from mmseg_diff.datasets.base import SceneDataset
from mmseg_diff.datasets.digest import compute_data_digest
from mmseg_diff.engine.configuration import LiteralConfig
from mmseg_diff.engine.model_file import build_record
from mmseg_diff.engine.stock_checkpoint import get_model_config
from mmseg_diff.errors import DivergenceError
from mmseg_diff.evaluation.scores import summarise_report
from mmseg_diff.files import write_file_atomically
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.raster.measure import measure_pixel_size
from mmseg_diff.geo.raster.scale import measure_magnification
from mmseg_diff.models.record import RECORD_KEY

_PATH_KEY_SUFFIXES = ("_root", "_dir", "_path", "_file", "_from", "checkpoint")
_PATH_KEYS = ("pretrained", "ddpm_weights", "ddpm_config", "class_weight")


def prepare_checkpoint(runner: Runner, checkpoint: dict[str, Any]) -> None:
    """Add the record to a checkpoint that is being saved, and leave only plain data in it."""
    if not all(weight.isfinite().all() for weight in checkpoint["state_dict"].values()):
        raise DivergenceError("weights are", checkpoint["meta"]["iter"])
    dataset, inputs = runner.train_dataloader.dataset, None
    if isinstance(dataset, SceneDataset):
        inputs = InputSpec(dataset.bands, dataset.legend)
        if "pixel_metres" not in runner.cfg.model.get("bands", {}):  # As in configs of release 0.2.
            raster = dataset.readers[dataset.scenes[0]].image.raster
            size = measure_pixel_size(raster)
            # Training read native pixels, so mapping must not resample them to square ones.
            if measure_magnification(raster, size) is None:
                inputs = InputSpec(replace(dataset.bands, pixel_metres=size), dataset.legend)
    record = build_record(get_model_config(runner.cfg), dataset.metainfo, inputs)
    checkpoint[RECORD_KEY] = {**record, "format": runner.cfg.get("model_format", FORMAT)}
    if "optimizer" in checkpoint:  # Resuming checks these.
        checkpoint[RECORD_KEY]["data_digest"] = compute_data_digest(dataset)
        checkpoint[RECORD_KEY]["is_fine_tuned"] = bool(runner.cfg.get("load_from"))
    config_text = LiteralConfig(
        _remove_paths(runner.cfg.to_dict()), format_python_code=False
    ).pretty_text
    checkpoint["meta"]["cfg"] = checkpoint["message_hub"]["runtime_info"]["cfg"] = config_text
    # The log history and the ETA are objects that only an unsafe load can restore.
    message_hub = checkpoint["message_hub"]
    for key in ("eta", "last_ckpt"):
        message_hub["runtime_info"].pop(key, None)
    message_hub.update(
        log_scalars={}, resumed_keys=dict.fromkeys(message_hub["runtime_info"], True)
    )
    if "optimizer" not in checkpoint:
        checkpoint.pop("ema_state_dict", None)
        checkpoint["meta"].get("dataset_meta", {}).pop("protocol", None)  # It names the directory.
        message_hub.update(runtime_info={"cfg": config_text}, resumed_keys={"cfg": True})


@master_only
def store_validation_scores(runner: Runner, path: Path) -> None:
    """Add the scores to the model file at ``path``, which is written before the last validation."""
    reports = (getattr(metric, "report", None) for metric in runner.val_evaluator.metrics)
    if not (report := next(filter(None, reports), None)) or not path.is_file():
        return
    checkpoint = read_checkpoint(path)
    if RECORD_KEY in checkpoint and checkpoint.get("meta", {}).get("iter") == runner.iter:
        checkpoint[RECORD_KEY][SCORES_KEY] = summarise_report(report)
        buffer = io.BytesIO()  # torch would report a full disk as a RuntimeError.
        torch.save(checkpoint, buffer)
        with write_file_atomically(path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())


def _remove_paths(value: Any, key: str = "") -> Any:
    """Return a config without paths and scene names. mmseg's inferencer reads the rest."""
    if isinstance(value, dict):
        return {
            name: _remove_paths(item, str(name))
            for name, item in value.items()
            if name != "holdout"
        }
    if isinstance(value, list | tuple):
        return type(value)(_remove_paths(item, key) for item in value)
    is_path = isinstance(value, str) and (
        key in _PATH_KEYS
        or key.endswith(_PATH_KEY_SUFFIXES)
        or (os.path.isabs(value) and key != "classes")
    )
    return "" if is_path or isinstance(value, os.PathLike) else value
