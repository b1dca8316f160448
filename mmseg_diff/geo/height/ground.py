"""The ground under an absolute DSM, estimated once per scene since a window may be all roof."""

import math
from collections.abc import Callable

import numpy as np
from rasterio.windows import Window
from scipy import ndimage

from mmseg_diff.geo.height.grids import fill_smoothly, filter_median, integrate_slopes
from mmseg_diff.geo.raster.windows import iterate_blocks

_CELLS_PER_WINDOW = 32
_SAMPLES_PER_SIDE = 4
_LARGE_CELL_COUNT, _MAX_CELL_COUNT = 250_000, 12_000_000
_TILE_CELLS, _TILE_MARGIN_CELLS = 768, 64
_TOLERANCE = 0.06  # In units of height_scale, so typically 0.25 m.
_SLOPE_TOLERANCE = 0.15  # The fraction of the rise across a cell that is added to the tolerance.
_ITERATION_COUNT = 3


class GroundSurface:
    """A surface through the ground points of a DSM, on a grid of cells about 3 m wide.

    A grey opening of ``window_size`` pixels removes raised objects, but would also truncate hills.
    It is therefore applied to the DSM less a trend: the integral of the local median slope, which
    follows hills and ridges and ignores walls. The cells that the opening retains are ground.
    Their slopes give the next trend, which continues the terrain's curvature under objects.

    Args:
        read_dsm: Returns the heights in a window, with NaN at nodata.
        height_scale: A quarter of the height of tall objects, in the unit of ``read_dsm``.
    """

    def __init__(
        self,
        read_dsm: Callable[[Window], np.ndarray],
        shape: tuple[int, ...],
        window_size: int,
        height_scale: float,
    ):
        stride = _choose_stride(shape, window_size)
        self._cell_size = stride * _SAMPLES_PER_SIDE
        heights, indices = _sample_low_points(read_dsm, shape, stride)
        kernel_size = max(window_size // self._cell_size, 3) | 1
        cells = np.empty_like(heights)
        margin = max(_TILE_MARGIN_CELLS, kernel_size)
        for tile in iterate_blocks(heights.shape, _TILE_CELLS, _TILE_CELLS):
            padded = tuple(slice(max(a - margin, 0), b + margin) for a, b in tile.toranges())
            positions = np.array(np.divmod(indices[padded], _SAMPLES_PER_SIDE), np.float32)
            offsets = (positions * stride + 0.5) / self._cell_size - 0.5
            ground = _estimate_ground(
                heights[padded], offsets, kernel_size, _TOLERANCE * height_scale
            )
            top, left = min(tile.row_off, margin), min(tile.col_off, margin)
            cells[tile.toslices()] = ground[top : top + tile.height, left : left + tile.width]
        self._cells = np.pad(cells, 1, "reflect", reflect_type="odd")

    def read(self, window: Window) -> np.ndarray:
        rows, row_weights = self._compute_weights(window.row_off, window.height)
        columns, column_weights = self._compute_weights(window.col_off, window.width)
        cells = self._cells[rows[0] : rows[-1] + 2]
        interpolated_rows = cells.take(columns, axis=1)
        interpolated_rows += (cells.take(columns + 1, axis=1) - interpolated_rows) * column_weights
        surface = np.diff(interpolated_rows, axis=0)[rows - rows[0]]
        surface *= row_weights[:, None]
        surface += interpolated_rows[rows - rows[0]]
        return surface

    def _compute_weights(self, start: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each pixel's preceding padded cell index and the weight of the next cell."""
        position = (np.arange(start, start + length) + 0.5) / self._cell_size + 0.5
        indices = position.astype(int)
        return indices, (position - indices).astype(np.float32)


def _choose_stride(shape: tuple[int, ...], window_size: int) -> int:
    """Return the sample spacing in pixels. It grows with the scene, to bound time and memory."""
    sample_count = math.prod(shape) / _SAMPLES_PER_SIDE**2
    stride = max(round(window_size / _CELLS_PER_WINDOW / _SAMPLES_PER_SIDE), 1)
    if sample_count / stride**2 > _LARGE_CELL_COUNT:
        stride = round(1.5 * stride)
    return max(stride, math.ceil(math.sqrt(sample_count / _MAX_CELL_COUNT)))


def _sample_low_points(
    read_dsm: Callable[[Window], np.ndarray], shape: tuple[int, ...], stride: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's lowest decile, and the flat index of that sample in the cell."""
    side, cell_size = _SAMPLES_PER_SIDE, _SAMPLES_PER_SIDE * stride
    heights = np.empty([-(-n // cell_size) for n in shape], np.float32)
    indices = np.empty(heights.shape, np.uint8)
    block_shape = (-(-n // cell_size) * cell_size for n in (512, 4096))
    for window in iterate_blocks(shape, *block_shape):
        samples = read_dsm(window)[::stride, ::stride]
        samples = np.pad(samples, [(0, -n % side) for n in samples.shape], constant_values=np.nan)
        rows, columns = (n // side for n in samples.shape)
        cells = samples.reshape(rows, side, columns, side).swapaxes(1, 2).reshape(rows, columns, -1)
        ordered = np.sort(cells)
        low = np.where(np.isnan(ordered[..., 9]), ordered[..., 0], ordered[..., 1])
        top, left = window.row_off // cell_size, window.col_off // cell_size
        target = np.s_[top : top + rows, left : left + columns]
        heights[target], indices[target] = low, (cells == low[..., None]).argmax(-1)
    return heights, indices


def _estimate_ground(
    heights: np.ndarray, offsets: np.ndarray, kernel_size: int, min_tolerance: float
) -> np.ndarray:
    """Return the ground at the cell centres. ``offsets`` locate ``heights`` relative to them."""
    nodata_mask = np.isnan(heights)
    if nodata_mask.all():
        return np.zeros_like(heights)
    datum = np.median(heights[~nodata_mask])
    heights = heights - datum
    median_size = max(kernel_size // 3, 5) | 1
    trend = _estimate_trend(heights, median_size)
    gradient = _compute_gradient(trend)
    heights -= (offsets * gradient).sum(0)
    tolerance = min_tolerance + _SLOPE_TOLERANCE * np.hypot(*gradient)
    nearest_valid = (
        tuple(ndimage.distance_transform_edt(nodata_mask, None, False, True))
        if nodata_mask.any()
        else ...
    )

    def open_residuals(surface: np.ndarray) -> np.ndarray:
        # The median removes low outliers, which an opening would retain.
        residuals = filter_median((heights - surface)[nearest_valid], 3)
        return ndimage.grey_opening(residuals, kernel_size)

    for iteration in range(_ITERATION_COUNT):
        opened = open_residuals(trend)
        if iteration:  # Restore the hilltops that the previous opening truncated.
            correction = _estimate_trend(heights - trend, median_size + 4)
            trend += correction
            opened = np.maximum(opened - correction, open_residuals(trend))
        else:  # Terraces have a median slope of 0, but a mean slope that the opening reveals.
            for _ in range(3):
                plane = _fit_plane(opened)
                opened = np.maximum(opened, plane + open_residuals(trend + plane))
        residuals = heights - trend
        ground_mask = np.abs(residuals - opened) < tolerance
        # Extend the ground into adjacent cells, such as the crests that the trend underestimates.
        base = _smooth_cells(fill_smoothly(np.where(ground_mask, residuals, np.nan)))
        ground_mask = (residuals - base < tolerance) & (residuals - opened > -4 * tolerance)
        if not ground_mask.any():
            return trend + opened + datum
        ground = np.where(ground_mask, heights, np.nan)
        slopes = (fill_smoothly(np.diff(ground, axis=axis)) for axis in (0, 1))
        trend = integrate_slopes(*(_smooth_cells(slope, 5) for slope in slopes))
        trend += _smooth_cells(fill_smoothly(ground - trend))
    return trend + datum


def _estimate_trend(cells: np.ndarray, median_size: int) -> np.ndarray:
    slopes = (filter_median(np.diff(cells, axis=axis), median_size) for axis in (0, 1))
    return integrate_slopes(*(_smooth_cells(fill_smoothly(slope)) for slope in slopes))


def _fit_plane(cells: np.ndarray) -> np.ndarray:
    """Return a plane with the mean slope of ``cells``."""
    slopes = _compute_gradient(cells).mean((1, 2))
    return np.tensordot(slopes, np.indices(cells.shape, np.float32), 1)


def _compute_gradient(cells: np.ndarray) -> np.ndarray:
    return np.array(
        [np.gradient(cells, axis=axis) if cells.shape[axis] > 1 else 0 * cells for axis in (0, 1)]
    )


def _smooth_cells(cells: np.ndarray, size: int = 3) -> np.ndarray:
    return ndimage.uniform_filter(cells, size, mode="nearest")
