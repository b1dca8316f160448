"""Hooks that visualise predictions and DDPM samples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmcv
import numpy as np
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel
from mmengine.runner import Runner
from mmseg.registry import HOOKS
from mmseg.structures import SegDataSample
from torch import Tensor

from mmseg_diff.datasets.base import SceneDataset
from mmseg_diff.engine import denoising_strip as strips
from mmseg_diff.engine.distributed import unwrap_model
from mmseg_diff.engine.prediction_outputs import get_picture_directory
from mmseg_diff.files import check_outputs
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.palette import ERROR_COLOUR
from mmseg_diff.geo.writers import pictures
from mmseg_diff.models.tuning.precision import autocast


def draw_scene_figure(
    name: str,
    optical: np.ndarray,
    predicted: np.ndarray,
    ground_truth: np.ndarray | None,
    classes: Sequence[str],
    palette: Sequence[Sequence[int]],
) -> np.ndarray:
    """Draw a scene's image and prediction, and its label and errors if it has a label."""
    stride = pictures.get_subsampling_stride(predicted.shape)
    shown = np.s_[..., ::stride, ::stride]
    predicted = np.where(np.isnan(optical[0]), np.uint8(IGNORE), predicted)
    panels = [
        ("Image", pictures.render_image(optical[shown])),
        ("Prediction", pictures.render_classes(predicted[shown], palette)),
    ]
    key = list(zip(classes, palette, strict=True))
    is_valid = predicted < len(classes)
    if ground_truth is not None and (is_scored := is_valid & (ground_truth < len(classes))).any():
        error_rate = np.count_nonzero(is_scored & (predicted != ground_truth)) / is_scored.sum()
        errors = pictures.render_errors(predicted[shown], ground_truth[shown], palette)
        panels.insert(1, ("Label", pictures.render_classes(ground_truth[shown], palette)))
        panels.append((f"Errors: {error_rate:.1%} of labelled pixels", errors))
        key.append(("error (correct pixels are pale)", ERROR_COLOUR))
        is_valid = is_scored
    if not is_valid.all():
        key.append(("unlabelled or no data", (0, 0, 0)))
    is_tall = predicted.shape[0] > 1.5 * predicted.shape[1]
    return pictures.compose_figure(name, panels, key, column_count=4 if is_tall else 2)


@HOOKS.register_module()
class SceneVisualizationHook(Hook):
    """Draws each scene's figure and denoising strip, for ``--show`` and ``--show-dir``.

    The stock hook reads the file again through OpenCV, which cannot read most bands.
    """

    def __init__(self, draw: bool = False, show: bool = False, wait_time: float = 0.0) -> None:
        self.draw, self.show, self.wait_time = draw, show, wait_time

    def before_test(self, runner: Runner) -> None:
        self._check_strip_paths(runner, runner.test_dataloader.dataset)

    def before_train(self, runner: Runner) -> None:
        if runner.val_loop is not None:
            self._check_strip_paths(runner, runner.val_dataloader.dataset)

    def _check_strip_paths(self, runner: Runner, dataset: Any) -> None:
        """``SceneHook`` checks the figures' paths, which are here so that no strip takes one."""
        if not (self.draw and isinstance(dataset, SceneDataset)):
            return
        if strips.has_denoising_stages(_get_segmentor(runner)):
            paths = dict(_get_picture_paths(runner, scene.name) for scene in dataset.scenes)
            check_outputs(
                [*paths, *paths.values()],
                dataset.list_input_files(),
                runner.cfg.get("overwrite", False),
                lambda path: path in paths or pictures.is_own_picture(path, strips.PICTURE_KIND),
            )

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Sequence[SegDataSample]
    ) -> None:
        if self.draw:
            self._draw_batch(runner, runner.test_dataloader.dataset, data_batch["inputs"], outputs)

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Sequence[SegDataSample]
    ) -> None:
        if self.draw:
            self._draw_batch(runner, runner.val_dataloader.dataset, data_batch["inputs"], outputs)

    def _draw_batch(
        self, runner: Runner, dataset: Any, inputs: Any, samples: Sequence[SegDataSample]
    ) -> None:
        if isinstance(inputs[0], Sequence):  # Under test-time augmentation, the first is unflipped.
            inputs = inputs[0]
        model = _get_segmentor(runner)
        legend = dataset.metainfo["classes"], dataset.metainfo["palette"]
        for pixels, sample in zip(inputs, samples, strict=True):
            if isinstance(dataset, SceneDataset):
                name, optical = sample.name, pixels.numpy()[: dataset.bands.optical]
            else:  # A stock pipeline's inputs are BGR, and may be resized.
                name = Path(sample.img_path).stem
                optical = mmcv.imread(sample.img_path, channel_order="rgb").transpose(2, 0, 1)
            predicted, ground_truth = (
                sample.get(key).data[0].byte().cpu().numpy() if key in sample else None
                for key in ("pred_sem_seg", "gt_sem_seg")
            )
            assert predicted is not None
            figure = draw_scene_figure(name, optical, predicted, ground_truth, *legend)
            figure_path, strip_path = _get_picture_paths(runner, name)
            pictures.save_picture(figure, figure_path)
            if strips.has_denoising_stages(model):
                window = _get_centre_window(model, pixels, sample)
                strip = strips.draw_denoising_strip(model, window, name, *legend)
                pictures.save_picture(strip, strip_path, strips.PICTURE_KIND)
            if self.show:
                runner.visualizer.show(figure, name, self.wait_time)


def _get_segmentor(runner: Runner) -> Any:
    model = unwrap_model(runner.model)
    return model.module if isinstance(model, BaseTTAModel) else model


def _get_picture_paths(runner: Runner, scene_name: str) -> tuple[Path, Path]:
    directory = Path(get_picture_directory(runner.cfg) or runner.log_dir)
    return directory / f"{scene_name}.png", directory / f"{scene_name}_denoising.png"


def _get_centre_window(model: Any, pixels: Tensor, sample: SegDataSample) -> np.ndarray:
    # The preprocessor puts a stock pipeline's bands in the model's order.
    (scene,) = model.data_preprocessor({"inputs": [pixels], "data_samples": [sample]})["inputs"]
    return strips.read_centre_window(
        model,
        lambda rows, columns: scene[:, rows, columns].float().cpu().numpy(),
        scene.shape[1:],
        sample.get("magnification"),
    )


@HOOKS.register_module()
class SampleGridHook(Hook):
    """Logs a grid of DDPM samples, generated with the EMA weights if there are any."""

    priority = "LOWEST"  # After CheckpointHook, so that a failure here loses no checkpoint.

    def __init__(self, interval: int = 5000, side: int = 3, num_steps: int = 25) -> None:
        self.interval, self.side, self.num_steps = interval, side, num_steps

    @master_only
    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not (self.every_n_train_iters(runner, self.interval) or self.is_last_train_iter(runner)):
            return
        ema_models = (hook.ema_model.module for hook in runner.hooks if hasattr(hook, "ema_model"))
        model = next(ema_models, unwrap_model(runner.model))
        with autocast(model.ddpm.betas.device, model.tuned):
            size = runner.train_dataloader.dataset.window
            images = model.ddpm.sample(self.side**2, size, self.num_steps)
        images = images * model.data_preprocessor.std + model.data_preprocessor.mean
        rows = images.unflatten(0, (self.side, self.side)).permute(2, 0, 3, 1, 4)
        grid = pictures.render_image(rows.flatten(3).flatten(1, 2).cpu().numpy())
        runner.visualizer.add_image("samples", grid, runner.iter + 1)
