"""Ground area and ground size of a pixel."""

import re

import numpy as np
from rasterio.crs import CRS
from rasterio.io import DatasetReader
from rasterio.warp import transform as transform_points
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.raster.georeference import (
    Georeference,
    is_geodetic,
    is_georeferenced,
    sample_window_points,
)
from mmseg_diff.geo.raster.windows import get_full_window

_EARTH_RADIUS = 6_371_007  # of the sphere with the ellipsoid's area
# Smaller pixels are coordinates in degrees under a projected CRS.
_MIN_PIXEL_METRES = 5e-4


def measure_pixel_area(raster: DatasetReader, window: Window | None = None) -> float | None:
    """Return the area in square metres of the centre pixel of ``window``.

    It is the projected area where the distortion is at most 2%, as in national grids and UTM.
    In degrees or Web Mercator, it is the area on the sphere. It is None without a geographic or
    projected CRS, and if the raster's coordinates are impossible in its CRS.
    """
    try:
        georeference = Georeference(raster)
    except FileError:  # Collinear control points.
        return None
    crs = georeference.crs
    if not crs or not is_geodetic(crs) or not is_georeferenced(raster):
        return None
    window = window or get_full_window(raster.shape)
    x, y = window.col_off + window.width / 2, window.row_off + window.height / 2
    corners = georeference.convert_to_ground(np.array([(x, y), (x + 1, y), (x, y + 1)]))
    transform = georeference.transform
    crs_area = abs(transform.determinant if transform else np.linalg.det(corners[1:] - corners[0]))
    projected_area = float(crs_area * crs.linear_units_factor[1] ** 2) if crs.is_projected else 0
    if crs.is_projected and projected_area < _MIN_PIXEL_METRES**2:
        return None
    # Pixels of exactly one degree are pixel indices under a geographic CRS.
    if crs.is_geographic and (crs_area == 1 or not _has_valid_angles(georeference, crs)):
        return None
    spherical_area = _measure_spherical_area(crs, corners)
    if spherical_area is None:
        return None if _is_terrestrial(crs) else projected_area or None
    is_distorted = abs(projected_area - spherical_area) > 0.02 * spherical_area
    return spherical_area if is_distorted else projected_area


def measure_pixel_size(raster: DatasetReader) -> float | None:
    area = measure_pixel_area(raster)
    return area and float(area**0.5)


def has_longitude_and_latitude(raster: DatasetReader) -> bool:
    """Return whether the raster's coordinates convert to a position on the Earth."""
    crs = Georeference(raster).crs
    return bool(crs and _is_terrestrial(crs) and measure_pixel_area(raster))


def _has_valid_angles(georeference: Georeference, crs: CRS) -> bool:
    """Test the centres of the corner pixels, since a global grid's edges may pass the poles."""
    rows, columns = georeference.shape
    pixels = sample_window_points(Window(0.5, 0.5, columns - 1, rows - 1), points_per_side=2)
    angles = np.abs(georeference.convert_to_ground(pixels)).max(0) * crs.units_factor[1]
    return bool((np.degrees(angles) <= (361, 90.001)).all())


def _measure_spherical_area(crs: CRS, corners: np.ndarray) -> float | None:
    """Return the area between the edges from the first corner, or None if PROJ cannot convert."""
    try:
        angles = np.radians(transform_points(crs, "EPSG:4326", *corners.T))
    except Exception:  # PROJ's errors have no public class: a non-Earth CRS, or out of bounds.
        return None
    if not np.isfinite(angles).all():
        return None
    # Unit vectors are continuous across the antimeridian and the poles.
    (longitude, latitude), cosine = angles, np.cos(angles[1])
    vectors = np.stack([cosine * np.cos(longitude), cosine * np.sin(longitude), np.sin(latitude)])
    edges = vectors.T[1:] - vectors.T[0]
    return float(np.linalg.norm(np.cross(*edges))) * _EARTH_RADIUS**2 or None


def _is_terrestrial(crs: CRS) -> bool:
    semi_major_axis = re.search(r'(?:SPHEROID|ELLIPSOID)\["[^"]*",([\d.]+)', crs.to_wkt())
    return not semi_major_axis or abs(float(semi_major_axis[1]) / _EARTH_RADIUS - 1) < 0.01
