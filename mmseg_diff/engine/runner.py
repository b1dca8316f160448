"""mmengine's runner, with safe checkpoint loading, CPU support and less terminal output."""

import logging
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, override

import torch
from mmengine.config import Config
from mmengine.dist import is_distributed, master_only
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

from mmseg_diff.checkpoints import read_checkpoint, restrict_to_plain_data
from mmseg_diff.compat import is_train_loop_built, skip_consumed_batches
from mmseg_diff.config_values import build_from_config
from mmseg_diff.datasets.base import SceneDataset
from mmseg_diff.engine.configuration import LiteralConfig
from mmseg_diff.engine.distributed import start_cpu_group, unwrap_model
from mmseg_diff.engine.faults import FaultHook, initialise_worker, set_parent_death_signal
from mmseg_diff.engine.hardware import check_gpus, choose_worker_count
from mmseg_diff.engine.model_file import read_record
from mmseg_diff.engine.resuming import (
    check_resumed_data,
    check_start_checkpoint,
    check_teacher_checkpoint,
    is_resuming,
    restore_earlier_recipe,
)
from mmseg_diff.engine.teaching.hook import TeacherHook, TeacherSettings
from mmseg_diff.engine.weights import load_exact_weights, load_matching_weights
from mmseg_diff.engine.work_directory import find_start_checkpoint, lock_work_directory
from mmseg_diff.errors import AggregateError, FileError, InputError
from mmseg_diff.files import translate_storage_errors, write_file_atomically
from mmseg_diff.models.record import check_types, serialise_config
from mmseg_diff.models.record_merge import is_same_family, merge_record

_FILE_ONLY_PREFIXES = ("Exp name", '"FileClient', '"HardDisk')


def _apply_record(
    cfg: Config, checkpoint: dict[str, Any], path: str, overrides: dict[str, Any]
) -> None:
    """Replace the network in ``cfg`` with the one that the checkpoint at ``path`` describes."""
    if (record := read_record(checkpoint, path)) is None:
        return
    parent, key = (cfg.model, "module") if "module" in cfg.model else (cfg, "model")
    # A record has no losses, so another family of model cannot be trained from it.
    if not cfg.get("train_cfg") or is_same_family(parent[key], record["model"]):
        model_overrides = {
            name.removeprefix("model."): value
            for name, value in overrides.items()
            if name.startswith("model.")
        }
        parent[key] = merge_record(parent[key], record["model"], path, model_overrides)
    else:
        check_types(serialise_config(record["model"]), path, serialise_config(parent[key]))
    if cfg.get("resume") and "optimizer" in checkpoint:
        restore_earlier_recipe(cfg, record["format"])


@RUNNERS.register_module()
class SceneRunner(Runner):
    """Config, environment and parameter listings go to the log file, and not to the terminal."""

    _has_started = _is_teaching = False
    _resumed_iteration: int | None = None
    _start_path: str | None = None
    _start_checkpoint: dict[str, Any] | None = None  # Released after it is loaded.

    @classmethod
    def from_cfg(cls, cfg: Config, overrides: dict[str, Any] | None = None) -> Runner:
        """``overrides`` are the ``--cfg-options``, which take precedence over a checkpoint."""
        path = find_start_checkpoint(cfg.work_dir, cfg.get("resume"), cfg.get("load_from"))
        checkpoint = None
        if path:
            checkpoint = read_checkpoint(path)
            if cfg.get("train_cfg"):
                check_start_checkpoint(cfg, checkpoint, path)
            _apply_record(cfg, checkpoint, path, overrides or {})
        if cfg.get("train_cfg"):
            check_teacher_checkpoint(cfg)
        # mmengine would have yapf format the config four times, which takes 5 s at 20 classes.
        unformatted_cfg = LiteralConfig(
            cfg.to_dict(), cfg.text, cfg.filename, format_python_code=False
        )
        runner = super().from_cfg(unformatted_cfg)
        runner._start_path, runner._start_checkpoint = path, checkpoint
        return runner

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        check_gpus()
        if self.distributed and not is_distributed() and not torch.cuda.is_available():
            timeout = env_cfg.get("dist_cfg", {}).get("timeout")
            start_cpu_group(self.launcher, timeout and timedelta(seconds=timeout))
        super().setup_env(env_cfg)
        set_parent_death_signal()

    def build_logger(self, *arguments: Any, **options: Any) -> Any:
        logger = super().build_logger(*arguments, **options)
        for handler in logger.handlers:
            if not isinstance(handler, logging.FileHandler):
                handler.filters = [self._should_print]
        return logger

    def _should_print(self, record: logging.LogRecord) -> bool:
        is_running = self._has_started or self._is_teaching
        return is_running and not str(record.msg).startswith(_FILE_ONLY_PREFIXES)

    def wrap_model(self, model_wrapper_cfg: Any, model: nn.Module) -> nn.Module:
        # Ranks that only test share no gradients. Apple's GPUs lack the float64 of our losses.
        if not self.cfg.get("train_cfg") or not (self.distributed or torch.cuda.is_available()):
            return revert_sync_batchnorm(model.cuda() if torch.cuda.is_available() else model)
        if self.distributed and model_wrapper_cfg is None:
            find_unused = self.cfg.get("find_unused_parameters", False)
            model_wrapper_cfg = {"type": "SceneDataParallel", "find_unused_parameters": find_unused}
        return super().wrap_model(model_wrapper_cfg, model)

    @staticmethod
    def build_dataloader(dataloader: Any, *arguments: Any, **options: Any) -> DataLoader:
        """Default to worker processes on a GPU. On a CPU they would compete with the model."""
        if isinstance(dataloader, dict) and torch.cuda.is_available():
            worker_count = choose_worker_count(dataloader)
            dataloader = {"num_workers": worker_count, "pin_memory": worker_count > 0, **dataloader}
        loader = Runner.build_dataloader(dataloader, *arguments, **options)
        loader.worker_init_fn = partial(initialise_worker, loader.worker_init_fn)
        return loader

    def train(self) -> nn.Module:
        error_messages = []
        for loop_name in ("train_loop", "val_loop"):  # Building each checks its data.
            try:
                getattr(self, loop_name)
            except InputError as error:
                error_messages.append(str(error))
        if error_messages:
            raise AggregateError("", dict.fromkeys(error_messages))
        self.register_hook(hook := FaultHook())
        with translate_storage_errors(self.work_dir), lock_work_directory(self.work_dir):
            path, checkpoint = self._start_path, self._start_checkpoint or {}
            if should_resume := is_resuming(self.cfg, checkpoint, path):
                check_resumed_data(self.train_dataloader.dataset, checkpoint, path)
            self._start_teaching(checkpoint if should_resume else {})
            del checkpoint
            with hook.handle_signals():
                model = super().train()
                if self._resumed_iteration == self.max_iters and self.val_loop is not None:
                    self.val_loop.run()  # The earlier run may have ended during validation.
        return model

    def _start_teaching(self, resumed_checkpoint: dict[str, Any]) -> None:
        dataset = self.train_dataloader.dataset
        values = self.cfg.get("teacher") or {}
        if isinstance(dataset, SceneDataset) and dataset.window and (values or not dataset.scenes):
            settings = build_from_config(TeacherSettings, values, "teacher")
            self.register_hook(hook := TeacherHook(self, settings))
            self._is_teaching = True
            hook.label_before_training(resumed_checkpoint)
            self._is_teaching = False

    def dump_config(self) -> None:
        """Leave it to ``SceneHook``, so that a test or a rejected run keeps the saved config."""

    @override
    def _init_model_weights(self) -> None:
        backbone = getattr(unwrap_model(self.model), "backbone", None)
        if backbone is not None and self._start_path:
            backbone.is_init = True  # Skip pretrained weights, which would be overwritten.
        with restrict_to_plain_data("The pretrained checkpoint that the config names"):
            super()._init_model_weights()

    def load_or_resume(self) -> None:
        if self._has_started:
            return
        self._has_started = True
        path, checkpoint = self._start_path, self._start_checkpoint or {}
        should_resume = is_resuming(self.cfg, checkpoint, path)
        if self.cfg.get("resume") and not should_resume:
            self.logger.info("There is no checkpoint to resume, so training starts at iteration 0.")
        if should_resume:
            self.resume(path)
            self._resumed_iteration = self.iter
            skip_consumed_batches(self.train_loop)
        elif path and is_train_loop_built(self):
            self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
            load_matching_weights(unwrap_model(self.model), checkpoint, path)
        elif path:
            self.load_checkpoint(path)
        self._start_checkpoint = None

    def load_checkpoint(self, filename: str, *_args: Any, **_kwargs: Any) -> dict[str, Any]:
        cached = self._start_checkpoint if filename == self._start_path else None
        checkpoint = cached or read_checkpoint(filename)
        if self.cfg.get("resume") and "optimizer" not in checkpoint:
            raise FileError(filename, "has no optimiser state to resume. Pass an iter_N.pth.")
        # On resuming, mmengine would execute the first and restore objects from the second.
        checkpoint.get("meta", {}).pop("config", None)
        checkpoint.get("message_hub", {}).update(log_scalars={})
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        loader = self.train_dataloader if self.cfg.get("resume") else self.test_dataloader
        load_exact_weights(unwrap_model(self.model), checkpoint, filename, loader.dataset.metainfo)
        return checkpoint

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *arguments: Any, **options: Any) -> None:
        with write_file_atomically(Path(out_dir) / filename) as temporary_path:
            super().save_checkpoint(str(temporary_path.parent), filename, *arguments, **options)
