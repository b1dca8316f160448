"""Which teacher labels which scenes, and when.

A teacher reads each block once, unaltered. The student then trains on crops of it that
``SurveyJitter`` alters, as in Noisy Student (Xie et al. 2020).
"""

import zlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from mmseg_diff.compat import restart_data_loader
from mmseg_diff.datasets.base import SceneDataset
from mmseg_diff.engine.distributed import unwrap_model
from mmseg_diff.engine.model_file import TrainedModel, load_model
from mmseg_diff.engine.teaching.blocks import Block, BlockGrid, log_progress
from mmseg_diff.engine.teaching.label_files import LabellingJob
from mmseg_diff.engine.teaching.teachers import (
    ModelTeacher,
    ProbeTeacher,
    Teacher,
    match_teacher_classes,
)
from mmseg_diff.errors import ConfigError, DownloadError, FileError
from mmseg_diff.geo.scene import limit_block_cache

_CHECKPOINT_KEY = "teacher_weights"
#: In pixels. A model gains from a wide window, and a transformer's cost per pixel grows with it.
_MODEL_BLOCK_SIZE, _PROBE_BLOCK_SIZE = 768, 252
#: The minimum ratio of trained pixels to pseudo-labelled pixels, which bounds the teachers' cost.
_MIN_VIEW_COUNT = 3
_MIN_BLOCK_COUNT = 64
#: A run with fewer crops skips the probe, whose download and inference would dominate its time.
_MIN_PROBE_CROP_COUNT = 400
_MAX_SPARSE_FRACTION = 0.25
#: A model that teaches itself would otherwise reinforce its own errors.
_MIN_SELF_CONFIDENCE = 0.8


@dataclass(frozen=True)
class TeacherSettings:
    """A config's ``teacher``.

    Attributes:
        encoder: A vision transformer of timm, whose features propagate sparse labels.
        checkpoint: A trained model that labels the scenes. Without one, the student labels the
            unlabelled scenes itself, half-way through the run.
        steps: That model's denoising steps, if not its own.
        label_weight: The weight of an existing label against that model's probabilities.
    """

    encoder: str | None = None
    checkpoint: str | None = None
    steps: int | None = None
    label_weight: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.label_weight <= 1:
            raise ConfigError("teacher.label_weight", f"is {self.label_weight}. Use 0 to 1.")

    @property
    def distils(self) -> bool:
        """Whether the teacher is another model, and not the student or its start model."""
        return bool(self.checkpoint) and self.label_weight < 1


class TeacherHook(Hook):
    """Gives a run's scene data set the labels of its teachers."""

    def __init__(self, runner: Runner, settings: TeacherSettings) -> None:
        self._runner, self._settings = runner, settings
        self._dataset: SceneDataset = runner.train_dataloader.dataset
        self._model = unwrap_model(runner.model)
        self._crop_count = runner.max_iters * runner.train_dataloader.batch_size * runner.world_size
        self._snapshot: dict[str, Tensor] | None = None

    @limit_block_cache()
    def label_before_training(self, resumed_checkpoint: dict[str, Any]) -> None:
        """This can take minutes, so the runner calls it before it defers signals."""
        dataset, checkpoint = self._dataset, self._settings.checkpoint
        if not (dataset.scenes or checkpoint):
            raise FileError(dataset.data_root, "has no labels. Set teacher.checkpoint to a model.")
        jobs = [self._plan_training_scenes()] if dataset.scenes else []
        if dataset.unlabelled_scenes and checkpoint:
            jobs.append(self._plan_unlabelled_scenes(self._load_teacher))
        self._run_jobs([job for job in jobs if job], 0)
        if dataset.unlabelled_scenes and (snapshot := resumed_checkpoint.get(_CHECKPOINT_KEY)):
            self._label_with_snapshot(snapshot, 0)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        is_past_midpoint = runner.max_iters <= 2 * (runner.iter + 1) < 2 * runner.max_iters
        has_teacher = self._settings.checkpoint or self._snapshot
        if is_past_midpoint and self._dataset.unlabelled_scenes and not has_teacher:
            snapshot = {key: v.cpu().clone() for key, v in self._model.state_dict().items()}
            self._label_with_snapshot(snapshot, runner.iter + 1)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if self._snapshot and "optimizer" in checkpoint:
            checkpoint[_CHECKPOINT_KEY] = self._snapshot

    @limit_block_cache()
    def _label_with_snapshot(self, snapshot: dict[str, Tensor], iteration: int) -> None:
        def build_teacher() -> ModelTeacher:
            model = deepcopy(self._model)
            model.load_state_dict(snapshot)
            teacher_model, count = (
                TrainedModel(model.eval(), self._dataset.inputs),
                model.num_classes,
            )
            return ModelTeacher(teacher_model, True, range(count), count)

        self._snapshot, checksum = snapshot, 0
        for tensor in snapshot.values():
            checksum = zlib.crc32(tensor.numpy().tobytes(), checksum)
        self._run_jobs([self._plan_unlabelled_scenes(build_teacher, checksum)], iteration)

    def _run_jobs(self, jobs: Sequence[LabellingJob], iteration: int) -> None:
        for job in jobs:
            if paths := job.run(Path(self._runner.work_dir), self._model.device):
                self._dataset.set_pseudo_labels(paths)
                restart_data_loader(self._runner.train_loop, iteration)

    def _count_blocks(self, block_size: int) -> int:
        assert self._dataset.window is not None
        pixel_count = self._crop_count * prod(self._dataset.window)
        return max(pixel_count // (_MIN_VIEW_COUNT * block_size**2), _MIN_BLOCK_COUNT)

    def _plan_unlabelled_scenes(
        self, build_teacher: Callable[[], ModelTeacher], checksum: int = 0
    ) -> LabellingJob:
        dataset, settings = self._dataset, self._settings
        grid = BlockGrid(dataset.unlabelled_scenes, dataset.readers, _MODEL_BLOCK_SIZE)
        blocks = grid.choose_blocks(self._count_blocks(_MODEL_BLOCK_SIZE))

        def build_teachers() -> list[Teacher]:
            teacher = build_teacher()
            teacher.match_colours(blocks)
            return [teacher]

        job = LabellingJob(
            "unlabelled", dataset, blocks, build_teachers, (settings, checksum), settings.checkpoint
        )
        return job if settings.distils else replace(job, min_confidence=_MIN_SELF_CONFIDENCE)

    def _plan_training_scenes(self) -> LabellingJob | None:
        dataset, settings = self._dataset, self._settings
        uses_probe = (
            bool(settings.encoder)
            and self._crop_count >= _MIN_PROBE_CROP_COUNT
            and dataset.crops.estimate_labelled_fraction() < _MAX_SPARSE_FRACTION
        )
        if not (uses_probe or settings.distils):
            return None
        label_weight = settings.label_weight if settings.distils else 1.0
        size = _PROBE_BLOCK_SIZE if uses_probe else _MODEL_BLOCK_SIZE
        grid, count = BlockGrid(dataset.scenes, dataset.readers, size), self._count_blocks(size)
        labelled_blocks = grid.choose_labelled_blocks(dataset.crops.label_index, count)
        blocks = list(dict.fromkeys(labelled_blocks + grid.choose_blocks(count)))[:count]
        build_teachers = partial(self._build_teachers, labelled_blocks if uses_probe else [])
        teacher_state = (settings, uses_probe)
        return LabellingJob(
            "train",
            dataset,
            blocks,
            build_teachers,
            teacher_state,
            settings.checkpoint,
            label_weight,
        )

    def _build_teachers(self, probe_blocks: Sequence[Block]) -> list[Teacher]:
        teachers: list[Teacher] = [self._load_teacher()] if self._settings.checkpoint else []
        if probe_blocks and (encoder := self._settings.encoder):
            try:
                probe = ProbeTeacher(encoder, self._dataset, self._model.device)
            except DownloadError as error:
                self._runner.logger.warning(f"The labels are not propagated. {error}")
                return teachers
            if probe.fit(log_progress(probe_blocks, "Computing features"), len(probe_blocks)):
                teachers.append(probe)
        return teachers

    def _load_teacher(self) -> ModelTeacher:
        path, legend = str(self._settings.checkpoint), self._dataset.legend
        model = load_model(path, self._model.device, self._settings.steps)
        assert legend is not None and model.inputs.legend is not None
        indices = match_teacher_classes(model.inputs.legend.classes, legend.classes, path)
        flips = not self._settings.distils  # Self-training needs better labels than one pass gives.
        return ModelTeacher(model, flips, indices, len(legend.classes))
