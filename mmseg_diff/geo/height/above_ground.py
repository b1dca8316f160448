"""Conversion of a DSM to height above ground."""

import numpy as np
from rasterio.fill import fillnodata
from rasterio.windows import Window

from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.height.raster import mask_sentinels
from mmseg_diff.geo.height.surface import Surface, WindowReader
from mmseg_diff.geo.raster.windows import get_full_window

_MAX_FILL_DISTANCE, _MAX_OPTIONAL_FILL_DISTANCE = 24, 4


def read_filled(
    read: WindowReader, shape: tuple[int, ...], window: Window, keep_gaps: bool = False
) -> np.ndarray:
    """Interpolate nodata near valid pixels. Elsewhere it becomes 0, or NaN with ``keep_gaps``.

    A pixel's value does not depend on ``window``.
    """
    heights = read(window)
    if not np.isnan(heights).any():
        return heights
    (top, bottom), (left, right) = window.toranges()
    distance = _MAX_OPTIONAL_FILL_DISTANCE if keep_gaps else _MAX_FILL_DISTANCE
    margin = distance + 1
    padded_window = Window.from_slices(
        (max(top - margin, 0), min(bottom + margin, shape[0])),
        (max(left - margin, 0), min(right + margin, shape[1])),
    )
    heights = read(padded_window)
    valid_mask = ~np.isnan(heights)
    if valid_mask.any():
        heights = fillnodata(heights, valid_mask, max_search_distance=distance)
    top, left = top - padded_window.row_off, left - padded_window.col_off
    heights = heights[top : top + window.height, left : left + window.width]
    return heights if keep_gaps else np.nan_to_num(heights)


def get_stated_kind(bands: Bands) -> str | None:
    """Return the kind that ``bands`` fixes for every DSM, or None if it is detected in each."""
    return bands.dsm_kind or ("absolute" if bands.height == "absolute" else None)


def height_of_array(dsm: np.ndarray, bands: Bands) -> np.ndarray:
    """Height above ground for a DSM that is already in memory, at the model's pixel size."""
    heights = mask_sentinels(dsm.astype(np.float32)) * np.float32(bands.dsm_scale or 1)
    surface = Surface(
        lambda window: heights[window.toslices()].copy(),
        dsm.shape,
        bands.ground_window,
        bands.height_scale,
    )
    if bands.height_optional and surface.is_placeholder():
        return np.full_like(heights, np.nan)
    is_absolute = (get_stated_kind(bands) or surface.detect_kind()) == "absolute"
    read = surface.read_filtered if is_absolute else surface.read
    return read_filled(read, dsm.shape, get_full_window(dsm.shape), bands.height_optional)
