"""Resampling between two grids of the same extent, window by window and in bounded memory.

A reduction averages by area. An enlargement repeats the nearest pixel, or interpolates bilinearly.
The weights depend on the grids alone, so a pixel's value is the same in any window.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import isqrt
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

type Magnification = tuple[float, float]
type ReadArray = Callable[[slice, slice], np.ndarray]

_TILE_VALUES = 1 << 24
_TILE_HEIGHT = 256


def magnify_shape(shape: Sequence[int], magnification: Magnification | None) -> tuple[int, int]:
    vertical, horizontal = magnification or (1, 1)
    return max(round(shape[0] * vertical), 1), max(round(shape[1] * horizontal), 1)


class AxisMapping(NamedTuple):
    """One axis of both grids. Positions are exact in units of 1 / (2 target_length) source px."""

    source_length: int
    target_length: int
    interpolate: bool = True

    @property
    def box_width(self) -> int:
        """In source pixels, rounded up. A target pixel depends on at most one more than this."""
        return -(-self.source_length // self.target_length)

    def build_weights(self, target: slice) -> tuple[slice, csr_array]:
        """Return the source pixels that ``target`` depends on, and the (target, source) weights."""
        if self.target_length > self.source_length and not self.interpolate:
            nearest = self.find_nearest(target)
            source = slice(int(nearest[0]), int(nearest[-1]) + 1)
            row_offsets, weights = np.arange(len(nearest) + 1), np.ones(len(nearest), np.float32)
            return source, csr_array((weights, nearest - source.start, row_offsets))
        # The mean under a box as wide as the larger pixel, which is bilinear for an enlargement.
        pixel, radius = 2 * self.target_length, max(self)
        centres = (2 * np.arange(target.start, target.stop)[:, None] + 1) * self.source_length
        low = np.maximum(centres - radius, 0)
        high = np.minimum(centres + radius, pixel * self.source_length)
        indices = low // pixel + np.arange(self.box_width + 1)
        overlaps = np.minimum(high, (indices + 1) * pixel) - np.maximum(low, indices * pixel)
        is_used = overlaps > 0
        weights, indices = (overlaps / (high - low))[is_used].astype(np.float32), indices[is_used]
        source = slice(int(indices[0]), int(indices[-1]) + 1)
        row_offsets = np.append(0, is_used.sum(1).cumsum())
        return source, csr_array((weights, indices - source.start, row_offsets))

    def find_nearest(self, target: slice) -> np.ndarray:
        """Return the index of the source pixel under the centre of each target pixel."""
        centres = (2 * np.arange(target.start, target.stop) + 1) * self.source_length
        return centres // (2 * self.target_length)

    def find_completed(self, source: slice) -> slice:
        """Return the target pixels whose last interpolated source pixel is in ``source``."""

        def count_completed(stop: int) -> int:
            if stop == self.source_length:
                return self.target_length
            last_centre = 2 * self.target_length * stop - max(self)
            return max((last_centre + self.source_length) // (2 * self.source_length), 0)

        return slice(count_completed(source.start), count_completed(source.stop))


class Resampler:
    """Computes windows of a target grid from a function that reads windows of a source grid.

    Args:
        depth: The number of values per pixel, which limits the area that is read at once.
        interpolate: Enlarge bilinearly. That suits probabilities but not images, because a model
            mistakes the smoothed texture for another land cover.
    """

    def __init__(
        self,
        source_shape: Sequence[int],
        target_shape: Sequence[int],
        depth: int,
        interpolate: bool = False,
    ) -> None:
        self.vertical, self.horizontal = (
            AxisMapping(source_length, target_length, interpolate)
            for source_length, target_length in zip(source_shape, target_shape, strict=True)
        )
        height = min(isqrt(_TILE_VALUES // depth), _TILE_HEIGHT)
        self._tile_height = max(height // self.vertical.box_width, 1)
        self._tile_width = max(_TILE_VALUES // (depth * height * self.horizontal.box_width), 1)

    def iterate_tiles(self, rows: slice, columns: slice) -> Iterator[tuple[slice, slice]]:
        """Split a target window into tiles that are small on both grids."""
        return product(split_slice(rows, self._tile_height), split_slice(columns, self._tile_width))

    def read_averages(self, read: ReadArray, rows: slice, columns: slice) -> np.ndarray:
        """Return float32 (channels, h, w) means over the source values that are not NaN."""

        def read_tile(rows: slice, columns: slice) -> np.ndarray:
            source_rows, row_weights = self.vertical.build_weights(rows)
            source_columns, column_weights = self.horizontal.build_weights(columns)

            def average(plane: np.ndarray) -> np.ndarray:
                if len(plane) > row_weights.shape[0]:  # Transpose the smaller of the two arrays.
                    return (column_weights @ (row_weights @ plane).T).T
                return row_weights @ (column_weights @ plane.T).T

            planes = read(source_rows, source_columns)
            tile = np.empty((len(planes), *_get_shape(rows, columns)), np.float32)
            for index, plane in enumerate(planes):
                if (is_nodata := np.isnan(plane)).any():
                    coverage = average((~is_nodata).astype(np.float32))
                    coverage[coverage == 0] = np.nan
                    tile[index] = average(np.where(is_nodata, 0, plane)) / coverage
                else:
                    tile[index] = average(plane)
            return tile

        return self._join_tiles(read_tile, rows, columns)

    def read_nearest(self, read: ReadArray, rows: slice, columns: slice) -> np.ndarray:
        """Return the (h, w) source values under the centres of the target pixels."""

        def read_tile(rows: slice, columns: slice) -> np.ndarray:
            y, x = self.vertical.find_nearest(rows), self.horizontal.find_nearest(columns)
            values = read(slice(int(y[0]), int(y[-1]) + 1), slice(int(x[0]), int(x[-1]) + 1))
            return values[y - y[0]][:, x - x[0]]

        return self._join_tiles(read_tile, rows, columns)

    def _join_tiles(self, read_tile: ReadArray, rows: slice, columns: slice) -> np.ndarray:
        result = np.empty(0)
        for y, x in self.iterate_tiles(rows, columns):
            tile = read_tile(y, x)
            if (y, x) == (rows, columns):
                return tile
            if not result.size:
                result = np.empty((*tile.shape[:-2], *_get_shape(rows, columns)), tile.dtype)
            result[..., shift_slice(y, -rows.start), shift_slice(x, -columns.start)] = tile
        return result


def shift_slice(indices: slice, offset: int) -> slice:
    return slice(indices.start + offset, indices.stop + offset)


def _get_shape(rows: slice, columns: slice) -> tuple[int, int]:
    return rows.stop - rows.start, columns.stop - columns.start


def split_slice(indices: slice, length: int) -> list[slice]:
    starts = range(indices.start, indices.stop, length)
    return [slice(start, min(start + length, indices.stop)) for start in starts]
