"""The hook that scene models need, under ``SceneRunner`` or mmengine's ``Runner``."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import broadcast, master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.registry import HOOKS

from mmseg_diff.datasets.base import SceneDataset
from mmseg_diff.engine.class_order import match_classes
from mmseg_diff.engine.configuration import check_input_copies
from mmseg_diff.engine.distributed import unwrap_model
from mmseg_diff.engine.prediction_outputs import check_prediction_outputs
from mmseg_diff.engine.saving import prepare_checkpoint, store_validation_scores
from mmseg_diff.engine.work_directory import (
    choose_test_metrics_path,
    prepare_work_directory,
    remove_partial_checkpoints,
    write_metrics,
)
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.scene import SceneSegmentor
from mmseg_diff.models.segmentors.stitching import get_scene_batch_size
from mmseg_diff.models.tuning.compilation import compile_for_shapes, compile_for_training


@HOOKS.register_module()
class SceneHook(Hook):
    """Binds the runner's events to the modules that check, compile, seed and record a run."""

    priority = "LOW"
    _is_training = False

    def before_run(self, runner: Runner) -> None:
        check_input_copies(runner.cfg)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        match_classes(runner, checkpoint)

    def before_train(self, runner: Runner) -> None:
        self._is_training = True
        if runner.val_loop is not None:
            check_prediction_outputs(runner, runner.val_dataloader.dataset, runner.val_evaluator)
        prepare_work_directory(runner)
        remove_partial_checkpoints(runner)
        model, loader = unwrap_model(runner.model), runner.train_dataloader
        _log_notes(runner, loader.dataset)
        if isinstance(model, SceneSegmentor) and getattr(loader.dataset, "window", None):
            model.window_size.copy_(torch.tensor(loader.dataset.window))
            compile_for_training(model, (runner.max_iters - runner.iter) * loader.batch_size)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        # mmengine resumes the seed but not the generators, which dropout draws from.
        seed_sequence = np.random.SeedSequence([runner.seed, runner.iter, runner.rank])
        torch.manual_seed(int(seed_sequence.generate_state(1)[0]))

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self.is_last_train_iter(runner):  # Before validation, which could fail.
            options = {"save_optimizer": False, "save_param_scheduler": False, "by_epoch": False}
            runner.save_checkpoint(runner.work_dir, "model.pth", **options)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        prepare_checkpoint(runner, checkpoint)

    def before_val(self, runner: Runner) -> None:
        # Each rank has its own batch statistics, and the first rank's are the ones saved.
        for buffer in runner.model.buffers():
            broadcast(buffer)
        self._prepare_evaluation(runner, runner.val_dataloader)

    def before_test(self, runner: Runner) -> None:
        self._test_metrics_path = choose_test_metrics_path(runner)
        check_prediction_outputs(runner, runner.test_dataloader.dataset, runner.test_evaluator)
        self._prepare_evaluation(runner, runner.test_dataloader)

    def _prepare_evaluation(self, runner: Runner, loader: Any) -> None:
        model, dataset = unwrap_model(runner.model).eval(), loader.dataset
        if isinstance(model, SceneSegmentor) and isinstance(dataset, SceneDataset):
            _log_notes(runner, dataset)
            model.predictor = predictor = WindowPredictor(model)
            # A worker passes each tensor of a batch through a file descriptor of its own.
            if loader.batch_size == 1 and not loader.num_workers:
                loader.batch_sampler.batch_size = get_scene_batch_size(predictor, dataset.shapes)
            shapes = dataset.shapes[:: runner.world_size]
            compile_for_shapes(
                predictor, shapes, loader.batch_sampler.batch_size if loader.batch_size else 1
            )

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        write_metrics(runner, runner.val_evaluator, Path(runner.work_dir, "metrics.json"))
        if self._is_training and runner.iter == runner.max_iters:
            store_validation_scores(runner, Path(runner.work_dir, "model.pth"))

    def after_test_epoch(self, runner: Runner, metrics: Any = None) -> None:
        write_metrics(runner, runner.test_evaluator, self._test_metrics_path)


@master_only
def _log_notes(runner: Runner, dataset: Any) -> None:
    for note in getattr(dataset, "notes", None) or ():
        runner.logger.warning(note)
