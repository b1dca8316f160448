"""What ``init`` takes from the model that a run fine-tunes or distils."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from mmseg_diff.checkpoints import read_checkpoint
from mmseg_diff.datasets.crops import CropReader
from mmseg_diff.engine.model_file import load_model, read_record
from mmseg_diff.engine.teaching.teachers import check_teacher_inputs, match_teacher_classes
from mmseg_diff.errors import FileError
from mmseg_diff.evaluation.scores import compute_confusion_matrix
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.legend import UNKNOWN, fold_name
from mmseg_diff.geo.scene import ReaderPool
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.audit import audit_scenes
from mmseg_diff.geo.survey.sampling import sample_evenly_spaced_items
from mmseg_diff.models.segmentors.predictor import WindowPredictor

_CROP_COUNT, _CROP_SIZE, _SCENE_COUNT = 24, (128, 128), 16
#: The mean recall over classes, rescaled so that chance is 0 and no error is 1.
_MIN_AGREEMENT = 0.3


class ReferenceModel:
    """``inputs`` is None for a checkpoint that does not describe them."""

    def __init__(self, path: Path) -> None:
        self.path, self.record = path, read_record(read_checkpoint(path), path)
        inputs = self.record and self.record["inputs"]
        self.inputs = InputSpec.from_dict(**inputs) if inputs and inputs["legend"] else None

    @cached_property
    def required_inputs(self) -> InputSpec:
        if self.inputs is None:
            raise FileError(
                self.path, "is not a segmentation model. Pass the model.pth of a training run."
            )
        return self.inputs

    def check_teacher(self, inputs: InputSpec, scenes: Sequence[Scene]) -> None:
        """Raise unless the model can label ``scenes`` with the classes of ``inputs``."""
        own_inputs = self.required_inputs
        assert own_inputs.legend is not None and inputs.legend is not None
        match_teacher_classes(own_inputs.legend.classes, inputs.legend.classes, str(self.path))
        check_teacher_inputs(scenes, own_inputs.bands, str(self.path))

    def get_continued_bands(
        self, inputs: InputSpec, scenes: Sequence[Scene], notes: list[str]
    ) -> Bands | None:
        """Return the model's bands if fine-tuning continues its task, and note if it does not."""
        if self.inputs is None or self.inputs.legend is None or inputs.legend is None:
            return None
        bands = self.inputs.bands
        if bands.height and inputs.bands.height:
            bands = replace(bands, height=inputs.bands.height)
        if {*map(fold_name, self.inputs.legend.classes)} != {
            *map(fold_name, inputs.legend.classes)
        }:
            difference = "classes"
        elif bool(bands.height) != bool(inputs.bands.height):
            difference = "use of height"
        elif audit_scenes(scenes, InputSpec(bands)).problems:
            difference = "bands or units"
        else:
            return bands
        notes.append(
            f"The data differs from {self.path} in its {difference}, so the new model will be "
            "fitted to these scenes alone."
        )
        return None

    def adopt_legend(
        self, inputs: InputSpec, scenes: Sequence[Scene], notes: list[str]
    ) -> InputSpec:
        """Give ``inputs`` the model's legend, if the legend inferred from ``scenes`` is part of it.

        A few new scenes seldom hold every class, but codes such as 0 and 1 may also mean anything
        else. The model's predictions must therefore agree with the labels.
        """
        if self.inputs is None or self.inputs.legend is None or (legend := inputs.legend) is None:
            return inputs
        own_legend = self.inputs.legend
        if len(legend.classes) > len(own_legend.classes) or any(
            value is not None for value in (legend.background, legend.threshold)
        ):
            return inputs
        own_legend = replace(
            own_legend,
            attribute=legend.attribute,
            background=None,
            ignore=list(dict.fromkeys([*own_legend.ignore, *legend.ignore])),
        )
        own_inputs = InputSpec(self.inputs.bands, own_legend)
        audit_result = audit_scenes(scenes, own_inputs)
        if audit_result.problems or audit_result.pixels[UNKNOWN]:
            return inputs
        if self._measure_agreement(scenes, own_inputs) < _MIN_AGREEMENT:
            return inputs
        notes.append(
            f"The labels agree with the {len(own_legend.classes)} classes of {self.path}, so "
            "those are used. A class table would override them."
        )
        return replace(inputs, legend=own_legend)

    def _measure_agreement(self, scenes: Sequence[Scene], inputs: InputSpec) -> float:
        predictor = WindowPredictor(load_model(self.path).segmentor)
        sampled_scenes = sample_evenly_spaced_items(scenes, _SCENE_COUNT)
        crops = CropReader(sampled_scenes, ReaderPool(inputs), (1, 1), balance_classes=True)
        generator, class_count = np.random.RandomState(0), predictor.model.num_classes
        confusion = np.zeros((class_count, class_count), int)
        for _ in range(_CROP_COUNT):
            crop = crops.read_crop(generator, _CROP_SIZE)
            predicted = predictor(torch.from_numpy(crop["img"]).permute(2, 0, 1)[None])[0].argmax(0)
            confusion += compute_confusion_matrix(
                crop["gt_seg_map"], predicted.numpy(), class_count
            )
        totals = confusion.sum(1)
        recall = (confusion.diagonal()[totals > 0] / totals[totals > 0]).mean()
        return (recall - 1 / class_count) / (1 - 1 / class_count)
