"""The magnification that brings a raster to a model's pixel size."""

from math import cos, hypot, isfinite, sqrt

from rasterio.io import DatasetReader

from mmseg_diff.errors import FileError
from mmseg_diff.geo.raster.measure import measure_pixel_size

_TOLERANCE_RATIO = 1.1
_MAX_ENLARGEMENT, _MAX_REDUCTION = 16, 64


def measure_magnification(
    raster: DatasetReader, pixel_metres: float | None
) -> tuple[float, float] | None:
    """Return the (vertical, horizontal) number of model pixels per raster pixel.

    A factor within ``_TOLERANCE_RATIO`` of 1 is 1. The result is None if both are, or if either
    pixel size is unknown.

    Raises:
        FileError: If the sizes differ too much for the model to apply.
    """
    if not pixel_metres or not (size := measure_pixel_size(raster)) or not isfinite(size):
        return None
    stretch = sqrt(_measure_aspect_ratio(raster))
    height, width = size * stretch, size / stretch
    factors = [side / pixel_metres for side in (height, width)]
    if max(factors) > _MAX_ENLARGEMENT * _TOLERANCE_RATIO or min(factors) < 1 / _MAX_REDUCTION:
        raise FileError(
            raster.name,
            f"has pixels of {width:.3g} x {height:.3g} m, and the model's are {pixel_metres:.3g} "
            f"m. Pixels are resampled if they are up to {_MAX_ENLARGEMENT} times larger or "
            f"{_MAX_REDUCTION} times smaller. Check the file's CRS, or keep its pixels with "
            "predict --native-pixels, or with bands.pixel_metres=None in a config.",
        )
    vertical, horizontal = (
        factor if max(factor, 1 / factor) > _TOLERANCE_RATIO else 1.0 for factor in factors
    )
    return None if vertical == horizontal == 1 else (vertical, horizontal)


def _measure_aspect_ratio(raster: DatasetReader) -> float:
    """Return a pixel's height over its width on the ground. A projection counts as conformal."""
    transform, x_scale = raster.transform, 1.0
    if raster.crs and raster.crs.is_geographic:
        _, latitude = transform * (raster.width / 2, raster.height / 2)
        x_scale = cos(latitude * raster.crs.units_factor[1])
    height = hypot(transform.b * x_scale, transform.e)
    return height / hypot(transform.a * x_scale, transform.d)
