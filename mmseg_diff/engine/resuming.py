"""Checks that a checkpoint belongs to the run that resumes or fine-tunes it."""

from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmseg_diff import config_path
from mmseg_diff.datasets.digest import compute_data_digest
from mmseg_diff.engine.model_file import read_record
from mmseg_diff.engine.work_directory import is_run_result
from mmseg_diff.errors import FileError
from mmseg_diff.models.record_merge import identify_model, is_same_family

_REMEDY = "Resume with that run's config and options, or give this run another --work-dir."


def is_resuming(cfg: Config, checkpoint: dict[str, Any], path: str | None) -> bool:
    """Return whether training continues from ``path``, instead of taking only its weights."""
    is_resumable = path != cfg.get("load_from") or "optimizer" in checkpoint
    return bool(cfg.get("resume") and path and is_resumable)


def restore_earlier_recipe(cfg: Config, model_format: int) -> None:
    """Remove from ``cfg`` what the shipped recipes have gained since a resumed run started.

    The run's optimiser state has fewer parameter groups than the current recipe makes.
    """
    if model_format >= 3:
        return
    cfg.update(model_format=model_format, teacher=None)
    groups = (cfg.optim_wrapper.get("paramwise_cfg") or {}).get("custom_keys", {})
    shipped_keys, earlier_keys = (
        _load_base_config(f"schedules/{name}.py").optim_wrapper.paramwise_cfg.custom_keys
        for name in ("fine_tune_light", "fine_tune")
    )
    for key in shipped_keys.keys() - earlier_keys.keys():
        if groups.get(key) == shipped_keys[key]:
            del groups[key]
    dataset = cfg.train_dataloader.dataset
    dataset.pop("balance_classes", None)
    if any(step["type"] == "SurveyJitter" for step in dataset.get("pipeline", ())):
        dataset.pipeline = _load_base_config("datasets/scenes.py").train_dataloader.dataset.pipeline
    if model_format == 1:
        dataset.pop("mosaic", None)


def _load_base_config(name: str) -> Config:
    return Config.fromfile(config_path(f"_base_/{name}"))


def check_teacher_checkpoint(cfg: Config) -> None:
    """Raise if this run would displace its own teacher."""
    path = (cfg.get("teacher") or {}).get("checkpoint")
    if path and is_run_result(Path(path), Path(cfg.work_dir)):
        raise FileError(
            path,
            f"is the teacher, and a result of an earlier run in {cfg.work_dir}. "
            "Give this run another --work-dir.",
        )


def check_start_checkpoint(cfg: Config, checkpoint: dict[str, Any], path: str) -> None:
    """Raise if resuming would continue another model, or fine-tuning would displace ``path``."""
    start_path = cfg.get("load_from")
    continues_start = path == start_path and is_resuming(cfg, checkpoint, path)
    if start_path and not continues_start and is_run_result(Path(start_path), Path(cfg.work_dir)):
        raise FileError(
            start_path,
            f"is the model to fine-tune, and a result of an earlier run in {cfg.work_dir}. "
            "Give this run another --work-dir.",
        )
    if not (is_resuming(cfg, checkpoint, path) and (record := read_record(checkpoint, path))):
        return
    if start_path and path != start_path and record.get("is_fine_tuned") is False:
        raise FileError(path, f"is from a run that did not start from {start_path}. {_REMEDY}")
    stored_model = record["model"]
    if not is_same_family(cfg.model, stored_model) or (
        # A fine-tuned run has its start model's network, and format 1 predates the shipped ones.
        not start_path
        and record["format"] > 1
        and identify_model(cfg.model) != identify_model(stored_model)
    ):
        raise FileError(path, f"is from a run of another model than the config's. {_REMEDY}")


def check_resumed_data(dataset: Any, checkpoint: dict[str, Any], path: Any) -> None:
    """Raise if the checkpoint was trained on other classes or scenes than ``dataset`` has."""
    record = read_record(checkpoint, path) or {}
    stored_classes, classes = record.get("classes"), dataset.metainfo.get("classes")
    if stored_classes and classes and list(stored_classes) != list(classes):
        raise FileError(path, f"has the classes {stored_classes}, not {classes}. {_REMEDY}")
    if record.get("data_digest") not in (None, compute_data_digest(dataset)):
        raise FileError(
            path,
            "was trained on other images or labels than the config's. To train it further on "
            "these, use init --from. Otherwise give this run another --work-dir.",
        )
