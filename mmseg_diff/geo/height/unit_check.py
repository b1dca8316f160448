"""Detection of heights in another unit than the model's, from the shape of raised objects.

The range alone is no evidence, since a field is low in any unit. But compact objects with smooth
tops and steep sides, 4 to 30 m wide, are buildings and trees, whose heights are known roughly.
"""

from dataclasses import dataclass, replace

import numpy as np
from rasterio.windows import Window
from scipy import ndimage

from mmseg_diff.geo.height.surface import Surface
from mmseg_diff.geo.raster.windows import get_full_window

_CELL_METRES = 0.8
_PATCH_METRES, _MIN_PATCH_METRES = 200, 90
_MIN_AREA = 30_000  # In square metres. A smaller scene may well have only shrubs.
_OBJECT_METRES = (4, 30)
_MAX_METRIC_HEIGHT_SCALE = 12  # Above it, a model's unrecorded unit is less than a metre.


@dataclass(frozen=True)
class _Objects:
    """The raised objects of a patch. ``top`` is the height of the tallest ones."""

    top: float
    median_height: float
    area_fraction: float
    count: int
    is_distinct: bool


def find_implausible_height(
    surface: Surface, is_absolute: bool, pixel_metres: float | None, model_unit: float | None
) -> float | None:
    """Return the height of the tall objects if it implies a wrong unit, or else None.

    Args:
        model_unit: The unit of the model's heights in metres, if it is known.
    """
    scale = surface.height_scale
    unit = model_unit or (1 if scale <= _MAX_METRIC_HEIGHT_SCALE else None)
    min_top, max_median, max_top = 0.8 * scale, 5 * scale, 25 * scale
    if unit:
        min_top = min(min_top, 3.5 / unit)
        max_median, max_top = max(max_median, 35 / unit), max(max_top, 500 / unit)
    low, high = np.percentile(surface.valid_samples, [1, 99])
    if high - low < max_median and not is_absolute and high > 1.5 * min_top:
        return None
    pixel_size = pixel_metres or 100 / surface.ground_window
    size = int(np.clip(_PATCH_METRES / pixel_size, 64, 2048))
    stride = max(round(_CELL_METRES / pixel_size), 1)
    low_patches = []
    for window in _list_patches(surface.shape, size):
        dsm = surface.read(window)[::stride, ::stride]
        if np.isnan(dsm).mean() > 0.5:
            continue
        is_measurable = bool(
            pixel_metres
            and pixel_metres <= 1.2
            and min(dsm.shape) * stride * pixel_metres >= _MIN_PATCH_METRES
        )
        # No estimate of the ground could then give a height above max_top.
        if not is_measurable and is_absolute and 4 * (np.nanmax(dsm) - np.nanmin(dsm)) < max_top:
            return None
        heights = dsm
        if is_absolute:
            heights = replace(
                surface,
                read=lambda window, dsm=dsm: dsm[window.toslices()].copy(),  # type: ignore[misc]
                shape=dsm.shape,
                ground_window=surface.ground_window // stride,
            ).read_filtered(get_full_window(dsm.shape))
        if (top := np.nanpercentile(heights, 98)) > max_top and pixel_size < 3:
            return float(top)
        if not pixel_metres or not is_measurable:
            return None
        objects = _measure_objects(dsm, heights, stride * pixel_metres)
        is_dense = objects.area_fraction > 0.08 and objects.count >= 12
        if is_dense and objects.median_height > max_median:
            return objects.top
        if min_top <= objects.top < max_median:
            return None
        low_patches.append(objects)
    if len(low_patches) * np.prod(np.minimum(surface.shape, size)) * pixel_size**2 < _MIN_AREA:
        return None
    if max(objects.top for objects in low_patches) >= min_top:
        return None
    return next(
        (
            objects.top
            for objects in low_patches
            if objects.is_distinct
            and objects.top not in (1, 2, 3)  # The quantisation steps of flat ground.
            and objects.area_fraction > 0.05
            and objects.count >= (5 if objects.top > min_top / 6 else 30)
        ),
        None,
    )


def _list_patches(shape: tuple[int, ...], size: int) -> list[Window]:
    """Return up to 3 x 3 windows with sides of at most ``size`` pixels."""
    rows, columns = (
        np.linspace(0, max(n - size, 0), int(np.clip(round(n / size), 1, 3)), dtype=int).tolist()
        for n in shape
    )
    height, width = (min(n, size) for n in shape)
    return [Window(left, top, width, height) for top in rows for left in columns]


def _measure_objects(dsm: np.ndarray, heights: np.ndarray, cell_metres: float) -> _Objects:
    def open_surface(values: np.ndarray, width_metres: float) -> np.ndarray:
        return ndimage.grey_opening(values, round(width_metres / cell_metres) | 1)

    narrow, wide = _OBJECT_METRES
    dsm, heights = np.nan_to_num(dsm, nan=np.nanmin(dsm)), np.nan_to_num(heights)
    tops = open_surface(heights, narrow)
    top = float(np.percentile(tops, 99.5))
    object_heights = tops - open_surface(tops, wide)
    # The second term excludes the edges of terraces, which the ground filter leaves raised.
    mask = (object_heights > 0.4 * top) & (dsm - open_surface(dsm, wide) > 0.3 * top)
    if top <= 0 or not mask.any():
        return _Objects(top, 0, 0, 0, False)
    roughness = np.abs(heights - ndimage.median_filter(heights, 3)).mean()
    wall_height = np.median(
        ndimage.morphological_gradient(heights, 5)[
            mask & ~ndimage.binary_erosion(mask, border_value=1)
        ]
    )
    return _Objects(
        top,
        float(np.median(object_heights[mask])),
        float(mask.mean()),
        ndimage.label(mask)[1],
        # Scrub and noise are rough in proportion to their height, and mounds have no walls.
        is_distinct=bool(roughness < 0.0105 * top and wall_height > 0.28 * top),
    )
