"""Predicting a part of a scene with the whole scene's windows, so that the two maps agree."""

from collections.abc import Callable, Iterator
from copy import copy
from itertools import groupby
from typing import override

import numpy as np
import torch
from rasterio.windows import Window
from torch import Tensor

from mmseg_diff.geo.mosaic_reader import MosaicReader
from mmseg_diff.geo.raster.windows import get_relative_window, pad_window
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.stitching import get_block_margin, resample_block, stitch_windows
from mmseg_diff.tiling.grid import Axis, WindowGrid
from mmseg_diff.tiling.rescale import Magnification, Resampler, magnify_shape, shift_slice
from mmseg_diff.tiling.stitch import StitchedBlock


class _CroppedAxis(Axis):
    """The windows of ``axis`` that overlap ``pixels``, with positions relative to ``extent``."""

    def __init__(self, axis: Axis, pixels: slice) -> None:
        starts = [x for x in axis.starts if pixels.start - axis.window < x < pixels.stop]
        self._axis, self.extent = axis, axis.get_extent(starts)
        self.length, self.window = self.extent.stop - self.extent.start, axis.window
        self.starts = [start - self.extent.start for start in starts]

    @override
    def get_weights(self, start: int) -> Tensor:
        return self._axis.get_weights(start + self.extent.start)


class PartialScene:
    """The model's windows that contribute to ``target``, in a scene of ``shape``.

    Attributes:
        input_window: The scene's pixels that those windows read.
    """

    def __init__(
        self,
        predictor: WindowPredictor,
        shape: tuple[int, int],
        magnification: Magnification | None,
        target: Window,
    ) -> None:
        self._predictor, self._shape, self._target = predictor, shape, target
        model_shape = magnify_shape(shape, magnification)
        self._is_resampled = model_shape != shape
        self._to_model = Resampler(shape, model_shape, predictor.model.bands.channels)
        self._to_scene = Resampler(model_shape, shape, predictor.depth, interpolate=True)
        grid = predictor.build_grid(model_shape)
        rows, columns = _find_source(self._to_scene, *target.toslices())
        self._axes = _CroppedAxis(grid.vertical, rows), _CroppedAxis(grid.horizontal, columns)
        extent = _find_source(self._to_model, *(axis.extent for axis in self._axes))
        self.input_window = Window.from_slices(*extent)

    def build_predictor(self) -> WindowPredictor:
        """Return a predictor that uses these windows when it maps ``input_window`` as a scene."""
        grid, predictor = WindowGrid(*self._axes), copy(self._predictor)

        def build_grid(shape: tuple[int, int]) -> WindowGrid:
            # Resampling may round the size of the part differently.
            is_same_size = tuple(shape) == tuple(axis.length for axis in self._axes)
            return grid if is_same_size else self._predictor.build_grid(shape)

        vars(predictor).update(build_grid=build_grid)
        return predictor

    def iterate_blocks(
        self, reader: MosaicReader, is_required: Callable[[Window], bool]
    ) -> Iterator[StitchedBlock]:
        """Yield blocks in the scene's coordinates that cover the target.

        Args:
            is_required: Whether a window of the scene has pixels whose result is used. The other
                windows are not read, and their results are arbitrary.
        """
        margin = get_block_margin(self._to_scene) if self._is_resampled else 0
        top, left = (axis.extent.start for axis in self._axes)

        def read(rows: slice, columns: slice) -> Tensor:
            window = Window.from_slices(shift_slice(rows, top), shift_slice(columns, left))
            return torch.from_numpy(self._read_required(reader, window, is_required))

        for block in stitch_windows(self._predictor, read, WindowGrid(*self._axes), margin):
            rows, columns = shift_slice(block.rows, top), shift_slice(block.columns, left)
            block = block._replace(rows=rows, columns=columns)
            yield from self._resample(block, reader) if self._is_resampled else [block]

    def _read_required(
        self, reader: MosaicReader, window: Window, is_required: Callable[[Window], bool]
    ) -> np.ndarray:
        """Read a block of windows on the model's grid, with nodata outside the required ones."""

        def read_scene(rows: slice, columns: slice) -> np.ndarray:
            part = Window.from_slices(rows, columns)
            return reader.read(get_relative_window(part, reader.window))

        def read_model(rows: slice, columns: slice) -> np.ndarray:
            if self._is_resampled:
                return self._to_model.read_averages(read_scene, rows, columns)
            return read_scene(rows, columns)

        def is_window_required(rows: slice, columns: slice) -> bool:
            part = Window.from_slices(*_find_source(self._to_model, rows, columns))
            # An interpolated pixel depends on the model's pixels around it.
            return is_required(pad_window(part, self._to_model.vertical.box_width + 1, self._shape))

        row_slices, column_slices = (
            [
                part
                for start in axis.starts
                if (part := shift_slice(axis.get_extent([start]), axis.extent.start))
                and low <= part.start
                and part.stop <= high
            ]
            for axis, (low, high) in zip(self._axes, window.toranges(), strict=True)
        )
        flags = [[is_window_required(y, x) for x in column_slices] for y in row_slices]
        if np.all(flags):
            return read_model(*window.toslices())
        pixels = np.full((reader.bands.channels, window.height, window.width), np.nan, np.float32)
        for rows, row_flags in zip(row_slices, flags, strict=True):
            for flag, group in groupby(zip(row_flags, column_slices, strict=True), lambda p: p[0]):
                if flag:
                    run = [columns for _, columns in group]
                    part = Window.from_slices(rows, (run[0].start, run[-1].stop))
                    values = read_model(*part.toslices())
                    pixels[:, *get_relative_window(part, window).toslices()] = values
        return pixels

    def _resample(self, block: StitchedBlock, reader: MosaicReader) -> Iterator[StitchedBlock]:
        bounds = self._target.toslices()
        for rows, columns, probabilities in resample_block(block, self._to_scene, bounds):
            if probabilities.any():
                part = get_relative_window(Window.from_slices(rows, columns), reader.window)
                pixels = torch.from_numpy(reader.image.read(part))
            else:  # Every window was skipped.
                pixels = torch.full((reader.bands.optical, *probabilities.shape[1:]), torch.nan)
            yield StitchedBlock(rows, columns, pixels, probabilities)


def _find_source(resampler: Resampler, rows: slice, columns: slice) -> tuple[slice, slice]:
    """Return the source pixels that a target window depends on."""
    rows, columns = (
        slice(
            axis.build_weights(slice(target.start, target.start + 1))[0].start,
            axis.build_weights(slice(target.stop - 1, target.stop))[0].stop,
        )
        for axis, target in ((resampler.vertical, rows), (resampler.horizontal, columns))
    )
    return rows, columns
