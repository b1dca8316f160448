"""Writing a block's labels from the teachers' probabilities and the labels that it has."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from mmseg_diff.datasets.loading import read_labels
from mmseg_diff.engine.teaching.blocks import Block
from mmseg_diff.engine.teaching.teachers import Teacher
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.scene import SceneReader
from mmseg_diff.geo.writers.rasters import create_sparse_class_raster
from mmseg_diff.resampling import resize
from mmseg_diff.tiling.stitch import compute_argmax


def write_pseudo_labels(
    path: Path,
    reader: SceneReader,
    blocks: Iterable[Block],
    teachers: Sequence[Teacher],
    label_weight: float,
    min_confidence: float,
) -> None:
    """Write a map on the scene's grid, which is nodata outside ``blocks``.

    Args:
        label_weight: The weight of an existing label against the teachers' probabilities.
        min_confidence: A pixel whose highest probability is below this gets no new label.
    """
    assert reader.legend is not None
    known_classes = [teacher.known_classes for teacher in teachers]
    is_known = torch.stack(known_classes).any(0)
    with create_sparse_class_raster(path, reader.image.raster, reader.legend) as raster:
        for block in blocks:
            labels = torch.from_numpy(read_labels(reader, block.window))
            predictions = [teacher.predict_block(block) for teacher in teachers]
            probabilities = merge_predictions(predictions, known_classes)
            merged = merge_labels(labels, probabilities, is_known, label_weight)
            nodata_mask = block.read_pixels(reader)[0].isnan()
            for mask in (nodata_mask, probabilities.amax(0) < min_confidence):
                merged[_resize_nearest(mask, labels.shape) > 0] = IGNORE
            raster.write(merged.numpy(), 1, window=block.window)


def merge_predictions(predictions: Sequence[Tensor], known_classes: Sequence[Tensor]) -> Tensor:
    """Average (C, h, w) probabilities. A class that one teacher lacks keeps the other's value."""
    if len(predictions) == 1:
        return predictions[0]
    first, second = (resize(values[None], predictions[0].shape[1:])[0] for values in predictions)
    total = torch.zeros_like(first)
    for own_values, other_values, is_known in zip(
        (first, second), (second, first), known_classes, strict=True
    ):
        adopted_values = other_values * ~is_known.view(-1, 1, 1)
        total += adopted_values + own_values * (1 - adopted_values.sum(0))
    return total / 2


def merge_labels(
    labels: Tensor, probabilities: Tensor, is_known: Tensor, label_weight: float
) -> Tensor:
    """Return (H, W) uint8 classes: the teacher's argmax, except where ``labels`` has one.

    There a pixel keeps its label with the probability ``label_weight``, and is otherwise drawn
    from ``probabilities``. In expectation, that is the soft target of knowledge distillation, and
    it needs no change to any model's loss. A label of a class that is not known is always kept.
    """
    is_labelled = labels != IGNORE
    if label_weight < 1:
        cumulative = probabilities.cumsum(0)
        draws = (cumulative[:-1] < torch.rand_like(cumulative[0]) * cumulative[-1]).sum(0)
        is_replaced = is_labelled & is_known[labels.where(is_labelled, 0).long()]
        is_replaced &= torch.rand(labels.shape) >= label_weight
        labels = _resize_nearest(draws, labels.shape).where(is_replaced, labels)
    return labels.where(is_labelled, _resize_nearest(compute_argmax(probabilities), labels.shape))


def _resize_nearest(classes: Tensor, size: torch.Size) -> Tensor:
    return F.interpolate(classes[None, None].byte(), size, mode="nearest-exact")[0, 0]
