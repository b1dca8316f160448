"""Whole scenes from a predictor of windows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from threading import Lock

import numpy as np
import torch
from torch import Tensor

from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.resampling import resize
from mmseg_diff.tiling.grid import WindowGrid
from mmseg_diff.tiling.rescale import Magnification, Resampler, magnify_shape, shift_slice
from mmseg_diff.tiling.stitch import StitchedBlock, compute_argmax, pad_to_window, stitch

type ReadPixels = Callable[[slice, slice], Tensor]


def iterate_scene_blocks(
    predictor: WindowPredictor,
    read: ReadPixels,
    shape: Sequence[int],
    magnification: Magnification | None = None,
    read_optical: ReadPixels | None = None,
) -> Iterator[StitchedBlock]:
    """Stream a scene in bounded memory. ``read`` is as for :func:`stitch`.

    Args:
        magnification: The model runs on the scene resampled by these factors. The blocks are on
            the scene's own grid in any case.
        read_optical: A faster ``read`` that omits the height, for a resampled block's ``pixels``.
    """
    if magnification is None:
        return stitch_windows(predictor, read, predictor.build_grid(shape))
    return _stitch_resampled_scene(predictor, read, shape, magnification, read_optical or read)


def stitch_windows(
    predictor: WindowPredictor, read: ReadPixels, grid: WindowGrid, margin: int = 0
) -> Iterator[StitchedBlock]:
    """Call :func:`stitch` with the batch size and memory limit of ``predictor``."""
    model = predictor.model
    batch_size, block_pixels = predictor.get_batch_size(grid.window), predictor.pixel_limit
    return stitch(
        predictor, read, grid, model.num_classes, batch_size, model.device, block_pixels, margin
    )


def _stitch_resampled_scene(
    predictor: WindowPredictor,
    read: ReadPixels,
    shape: Sequence[int],
    magnification: Magnification,
    read_optical: ReadPixels,
) -> Iterator[StitchedBlock]:
    model_shape = magnify_shape(shape, magnification)
    to_model = Resampler(shape, model_shape, predictor.model.bands.channels)
    to_scene = Resampler(model_shape, shape, predictor.depth, interpolate=True)
    read_lock = Lock()  # The stitcher reads on a second thread, and GDAL is not thread-safe.

    def read_resampled(rows: slice, columns: slice) -> Tensor:
        with read_lock:
            pixels = to_model.read_averages(lambda *tile: read(*tile).numpy(), rows, columns)
        return torch.from_numpy(pixels)

    def read_locked(rows: slice, columns: slice) -> Tensor:
        with read_lock:
            return read_optical(rows, columns)

    grid = predictor.build_grid(model_shape)
    for block in stitch_windows(predictor, read_resampled, grid, get_block_margin(to_scene)):
        for rows, columns, probabilities in resample_block(block, to_scene):
            yield StitchedBlock(rows, columns, read_locked(rows, columns), probabilities)


def get_block_margin(to_scene: Resampler) -> int:
    """Return the ``margin`` of the blocks for :func:`resample_block`."""
    return max(to_scene.vertical.box_width, to_scene.horizontal.box_width)


def resample_block(
    block: StitchedBlock, to_scene: Resampler, bounds: tuple[slice, slice] | None = None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the scene's rows, columns and probabilities that ``block`` completes in ``bounds``."""
    values, margin = block.probabilities.cpu().numpy(), get_block_margin(to_scene)
    top, left = block.rows.start - margin, block.columns.start - margin

    def read_values(rows: slice, columns: slice) -> np.ndarray:
        return values[:, shift_slice(rows, -top), shift_slice(columns, -left)]

    rows = to_scene.vertical.find_completed(block.rows)
    columns = to_scene.horizontal.find_completed(block.columns)
    if bounds:
        rows, columns = (
            slice(max(part.start, bound.start), min(part.stop, bound.stop))
            for part, bound in zip((rows, columns), bounds, strict=True)
        )
    if rows.start >= rows.stop or columns.start >= columns.stop:
        return
    for tile in to_scene.iterate_tiles(rows, columns):
        probabilities = torch.from_numpy(to_scene.read_averages(read_values, *tile))
        # A skipped window of nodata contributes zeros to the pixels beside it.
        probabilities /= probabilities.sum(0).clamp_(min=1e-12)
        yield *tile, probabilities


def predict_scene(
    predictor: WindowPredictor, scene: Tensor, magnification: Magnification | None = None
) -> Tensor:
    """The (C, H, W) probabilities of a (channels, H, W) scene, channels-last on the host."""
    model, scene, shape = predictor.model, scene.float().cpu(), scene.shape[1:]
    if model.test_cfg.mode == "whole":
        window = resize(scene[None], predictor.build_grid(shape).window).to(model.device)
        return resize(predictor(window), shape)[0].cpu()
    probabilities = torch.empty(*shape, model.num_classes).movedim(-1, 0)
    for block in _iterate_tensor_blocks(predictor, scene, magnification):
        probabilities[:, block.rows, block.columns] = block.probabilities
    return probabilities


def predict_scene_classes(
    predictor: WindowPredictor, scene: Tensor, magnification: Magnification | None = None
) -> Tensor:
    """The (1, H, W) argmax of :func:`predict_scene` in sliding mode, computed block by block."""
    classes = torch.empty(1, *scene.shape[1:], dtype=torch.int64)
    for block in _iterate_tensor_blocks(predictor, scene.float().cpu(), magnification):
        classes[0, block.rows, block.columns] = compute_argmax(block.probabilities)
    return classes


def _iterate_tensor_blocks(
    predictor: WindowPredictor, scene: Tensor, magnification: Magnification | None
) -> Iterator[StitchedBlock]:
    shape = scene.shape[1:]
    return iterate_scene_blocks(predictor, lambda *slices: scene[:, *slices], shape, magnification)


def predict_scenes(
    predictor: WindowPredictor,
    scenes: Sequence[Tensor],
    magnification: Magnification | None = None,
) -> Iterator[Tensor]:
    """:func:`predict_scene` for each. Consecutive scenes of one window each share batches."""
    for shape, group in groupby(scenes, lambda scene: scene.shape[1:]):
        grid = predictor.build_grid(shape)
        if predictor.model.test_cfg.mode == "whole" or len(grid) > 1 or magnification:
            yield from (predict_scene(predictor, scene, magnification) for scene in group)
            continue
        windows = pad_to_window(torch.stack([*group]).float(), grid.window)
        for batch in windows.split(predictor.get_batch_size(grid.window)):
            values = predictor(batch.to(predictor.model.device))[..., : shape[0], : shape[1]]
            yield from values.cpu().contiguous(memory_format=torch.channels_last)


def get_scene_batch_size(predictor: WindowPredictor, shapes: Iterable[tuple[int, int]]) -> int:
    """The scene count for :func:`predict_scenes`: a batch if each is one window, or else 1."""
    grids = map(predictor.build_grid, set(shapes))
    return min(predictor.get_batch_size(grid.window) if len(grid) == 1 else 1 for grid in grids)
