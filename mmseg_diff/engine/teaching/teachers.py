"""The teachers: a trained model, and a probe that is fitted to the existing labels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from mmengine.logging import print_log
from torch import Tensor

from mmseg_diff.datasets.base import SceneDataset
from mmseg_diff.engine.model_file import TrainedModel
from mmseg_diff.engine.teaching.blocks import Block
from mmseg_diff.errors import FileError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.legend import IGNORE, fold_name
from mmseg_diff.geo.scene import ReaderPool
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.audit import audit_scenes
from mmseg_diff.geo.survey.sampling import sample_evenly_spaced_items
from mmseg_diff.models.feature_probe import FeatureProbe
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.stitching import predict_scene

_MAX_SAMPLE_COUNT, _MAX_CACHED_BLOCKS = 100_000, 1000
_COLOUR_BLOCK_COUNT, _COLOUR_WINDOW_SIZE, _MAX_GAIN = 32, 256, 4


class Teacher(Protocol):
    """``known_classes`` is a mask over the student's classes."""

    known_classes: Tensor

    def predict_block(self, block: Block) -> Tensor:
        """Return (C, h, w) probabilities of the student's classes, at any pixel size."""


class ModelTeacher:
    """A trained model, which reads the scenes with its own bands and pixel size.

    Args:
        class_indices: The index of each of its classes among the student's ``class_count``.
    """

    def __init__(
        self, model: TrainedModel, flips: bool, class_indices: Sequence[int], class_count: int
    ) -> None:
        self._predictor = WindowPredictor(model.segmentor, flips)
        self._readers = ReaderPool(InputSpec(model.inputs.bands))
        self._class_indices = list(class_indices)
        self._colour_transform: tuple[Tensor, Tensor] | None = None
        self.known_classes = torch.zeros(class_count, dtype=torch.bool)
        self.known_classes[self._class_indices] = True

    def match_colours(self, blocks: Sequence[Block]) -> None:
        """Read later blocks with the training data's mean and contrast, if confidence rises.

        That undoes another survey's light. It is wrong where the land cover differs instead.
        """
        bands, samples, windows = self._predictor.model.bands, [], []
        for block in sample_evenly_spaced_items(blocks, _COLOUR_BLOCK_COUNT):
            pixels = self._read_block(block)
            samples.append(pixels[: bands.optical, ::8, ::8].flatten(1).clone())
            windows.append(pixels[:, :_COLOUR_WINDOW_SIZE, :_COLOUR_WINDOW_SIZE].clone())
        values = torch.cat(samples, 1)
        if (values := values[:, ~values[0].isnan()]).shape[1] < 2:
            return
        gain = (torch.tensor(bands.std) / values.std(1)).clamp(1 / _MAX_GAIN, _MAX_GAIN)
        offset = torch.tensor(bands.mean) - gain * values.mean(1)
        confidence = self._measure_confidence(windows)
        self._colour_transform = gain.view(-1, 1, 1), offset.view(-1, 1, 1)
        if self._measure_confidence(windows) > confidence:
            print_log("The teacher matches the scenes' colours to its training data.", "current")
        else:
            self._colour_transform = None

    def _measure_confidence(self, windows: Sequence[Tensor]) -> float:
        return sum(float(self._predict_pixels(w).amax(0)[~w[0].isnan()].sum()) for w in windows)

    def _read_block(self, block: Block) -> Tensor:
        scene = _adapt_scene(block.scene, self._predictor.model.bands)
        return block.read_pixels(self._readers[scene])

    def _predict_pixels(self, pixels: Tensor) -> Tensor:
        if self._colour_transform:
            gain, offset = self._colour_transform
            pixels = torch.cat([pixels[: len(gain)] * gain + offset, pixels[len(gain) :]])
        return predict_scene(self._predictor, pixels)

    def predict_block(self, block: Block) -> Tensor:
        values = self._predict_pixels(self._read_block(block))
        probabilities = values.new_zeros(len(self.known_classes), *values.shape[1:])
        probabilities[self._class_indices] = values
        return probabilities


def match_teacher_classes(
    teacher_classes: Sequence[str], classes: Sequence[str], path: str
) -> list[int]:
    """Return the index in ``classes`` of each class of the teacher at ``path``."""
    names = [fold_name(name) for name in classes]
    if missing := [name for name in teacher_classes if fold_name(name) not in names]:
        raise FileError(
            path,
            f"cannot be the teacher, since it has the classes {missing}, which are not among "
            f"{list(classes)}. Give the data a class table with the teacher's names.",
        )
    return [names.index(fold_name(name)) for name in teacher_classes]


def check_teacher_inputs(scenes: Sequence[Scene], bands: Bands, path: str) -> None:
    """Raise if the model at ``path``, which takes ``bands``, cannot read ``scenes``."""
    audit_result = audit_scenes([_adapt_scene(scene, bands) for scene in scenes], InputSpec(bands))
    if audit_result.problems:
        raise FileError(path, f"cannot be the teacher for this data. {audit_result.problems[0]}")


def _adapt_scene(scene: Scene, bands: Bands) -> Scene:
    return replace(scene, without_height=scene.dsm is None and bands.height_optional)


class ProbeTeacher:
    """A :class:`FeatureProbe`. It knows the classes that are labelled in the blocks of ``fit``."""

    def __init__(self, model_name: str, dataset: SceneDataset, device: torch.device) -> None:
        assert dataset.legend is not None
        self._readers, self._class_count = dataset.readers, len(dataset.legend.classes)
        self._probe = FeatureProbe(model_name, dataset.bands, self._class_count).to(device)
        self._tokens: dict[Block, Tensor] = {}

    def fit(self, blocks: Iterable[Block], block_count: int) -> bool:
        """Return False if the blocks have no label at the model's pixel size."""
        features, classes = [], []
        for block in blocks:
            crop = block.open_crop(self._readers[block.scene])
            pixels = torch.from_numpy(crop.read_pixels())
            labels = torch.from_numpy(crop.read_labels()).long()
            labels[pixels[0].isnan()] = IGNORE
            tokens = self._probe.compute_tokens(pixels)
            if len(self._tokens) < _MAX_CACHED_BLOCKS:
                self._tokens[block] = tokens.half().cpu()
            rows, columns = _sample_labelled_pixels(labels, _MAX_SAMPLE_COUNT // block_count + 1)
            features.append(self._probe.sample_features(pixels, tokens, rows, columns))
            classes.append(labels[rows, columns])
        self.known_classes = torch.cat(classes).bincount(minlength=self._class_count) > 0
        if has_labels := bool(self.known_classes.any()):
            self._probe.fit(torch.cat(features), torch.cat(classes).to(features[0].device))
        return has_labels

    def predict_block(self, block: Block) -> Tensor:
        pixels = block.read_pixels(self._readers[block.scene])
        if (tokens := self._tokens.pop(block, None)) is None:
            tokens = self._probe.compute_tokens(pixels)
        return self._probe(pixels, tokens.to(self._probe.preprocessor.mean)).cpu()


def _sample_labelled_pixels(labels: Tensor, max_count: int) -> Tensor:
    """Return the (2, n) rows and columns of a sample, in which small objects are not lost."""
    positions = (labels != IGNORE).nonzero().T
    if positions.shape[1] <= max_count:
        return positions
    classes = labels[*positions]
    return positions[:, classes.bincount().double().pow(-0.5)[classes].multinomial(max_count)]
