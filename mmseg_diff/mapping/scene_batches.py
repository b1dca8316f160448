"""Scenes of one window each, which share the model's forward passes."""

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod

import torch
from torch import Tensor

from mmseg_diff.geo.raster.windows import get_full_window
from mmseg_diff.geo.scene import SceneReader
from mmseg_diff.mapping.outputs import MappedScene, Output
from mmseg_diff.mapping.stream import build_height_tags, write_outputs
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.stitching import get_scene_batch_size, predict_scenes
from mmseg_diff.tiling.stitch import StitchedBlock

_MAX_BATCH_SIZE = 32


def list_batch_sizes(
    predictor: WindowPredictor, shapes: Sequence[tuple[int, int] | None]
) -> list[int]:
    """Return how many scenes of each shape fit in a batch. A scene of shape None runs alone."""

    @cache
    def get_size(shape: tuple[int, int] | None) -> int:
        # predict_scenes would resize the scene in "whole" mode, which mapping never does.
        if not shape or not prod(shape) or predictor.model.test_cfg.mode == "whole":
            return 1
        return min(get_scene_batch_size(predictor, [shape]), _MAX_BATCH_SIZE)

    return list(map(get_size, shapes))


def group_indices(
    indices: Sequence[int], batch_sizes: Sequence[int], max_size: int = _MAX_BATCH_SIZE
) -> Iterator[list[int]]:
    """Split ``indices`` into consecutive groups, none larger than a member's batch size."""
    group: list[int] = []
    for index in indices:
        if len(group) >= min(max_size, *(batch_sizes[member] for member in (*group, index))):
            yield group
            group = []
        group.append(index)
    if group:
        yield group


class LoadedScene:
    """A scene's pixels in memory, and after :func:`predict_batch` its probabilities."""

    probabilities: Tensor

    def __init__(self, reader: SceneReader) -> None:
        self._tags, self._window = (
            build_height_tags(reader),
            get_full_window(reader.image.raster.shape),
        )
        self.pixels = torch.from_numpy(reader.read(self._window))

    def write(self, scene: MappedScene, outputs: Sequence[Output]) -> None:
        scene.tags.update(self._tags)
        rows, columns = self._window.toslices()
        block = StitchedBlock(rows, columns, self.pixels, self.probabilities)
        write_outputs([block], scene, outputs)


def predict_batch(predictor: WindowPredictor, scenes: Sequence[LoadedScene]) -> None:
    scenes = sorted(scenes, key=lambda scene: scene.pixels.shape)
    results = predict_scenes(predictor, [scene.pixels for scene in scenes])
    for scene, probabilities in zip(scenes, results, strict=True):
        scene.probabilities = probabilities.contiguous()
