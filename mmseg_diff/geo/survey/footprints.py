"""The ground that rasters cover, and a spatial index of it."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.warp import transform_bounds
from rasterio.windows import Window

from mmseg_diff.errors import InputError
from mmseg_diff.geo.raster.align import compute_bounds
from mmseg_diff.geo.raster.georeference import (
    Bounds,
    Georeference,
    get_longitude_period,
    is_geodetic,
    is_georeferenced,
    unwrap,
)
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.windows import get_full_window


@dataclass(frozen=True, slots=True)
class Footprint:
    """The grid of a georeferenced raster. ``crs`` is WKT, and is empty unless geodetic."""

    crs: str
    transform: Affine
    shape: tuple[int, int]

    def get_bounds(self, window: Window | None = None, crs: str = "") -> Bounds | None:
        """Return the bounding box of ``window`` in ``crs``, or None if it has none there."""
        bounds = compute_bounds(self.transform, window or get_full_window(self.shape))
        if not (crs and self.crs) or crs == self.crs:
            return bounds
        try:
            bounds = transform_bounds(_parse_crs(self.crs), _parse_crs(crs), *bounds)
        except Exception:  # PROJ's errors have no public class.
            return None
        return bounds if np.isfinite(bounds).all() else None


_parse_crs = lru_cache(64)(CRS.from_wkt)


@lru_cache(maxsize=64)
def _get_period(crs: str) -> float | None:
    return get_longitude_period(_parse_crs(crs)) if crs else None


def read_footprint(path: Path) -> Footprint | None:
    """Return None for a file that has no georeference, or is no readable raster."""
    try:
        stat = os.stat(path)
        return _read_footprint_cached(path, stat.st_ino, stat.st_mtime_ns, stat.st_size)
    except (OSError, InputError):
        return None


@lru_cache(maxsize=1 << 16)
def _read_footprint_cached(path: Path, *version: int) -> Footprint | None:
    with open_raster(path) as raster:
        if not is_georeferenced(raster):
            return None
        georeference, (height, width) = Georeference(raster), raster.shape
        if (transform := georeference.transform) is None:  # Three corners approximate it.
            corners = np.array([(0, 0), (width, 0), (0, height)], float)
            origin, right, bottom = georeference.convert_to_ground(corners)
            matrix = np.column_stack([(right - origin) / width, (bottom - origin) / height, origin])
            transform = Affine(*matrix.ravel().tolist())
        crs = georeference.crs
        return Footprint(crs.to_wkt() if crs and is_geodetic(crs) else "", transform, raster.shape)


class FootprintIndex[T]:
    """Finds the items whose bounding boxes overlap a raster, in any CRS."""

    def __init__(self, entries: Iterable[tuple[T, Footprint | None, Window | None]]) -> None:
        groups = defaultdict(list)
        for item, footprint, window in entries:
            if footprint:
                groups[footprint.crs].append((item, footprint.get_bounds(window)))
        self._groups = {
            crs: ([item for item, _ in group], np.array([box for _, box in group]).T.copy())
            for crs, group in groups.items()
        }

    def query(self, footprint: Footprint, window: Window | None = None) -> list[tuple[T, float]]:
        """Return items with the fraction of ``window`` that each covers, largest first.

        An overlap of less than half a pixel, as between adjacent tiles, is omitted.
        """
        matches = []
        side = max((window.height, window.width) if window else footprint.shape)
        for crs, (items, boxes) in self._groups.items():
            if (bounds := footprint.get_bounds(window, crs)) is None:
                continue
            west, south, east, north = bounds
            period = _get_period(crs)
            east += period if period and east < west else 0  # It crosses the antimeridian.
            shifts = unwrap(boxes[0], west, period) - boxes[0]
            widths = np.minimum(boxes[2] + shifts, east) - np.maximum(boxes[0] + shifts, west)
            heights = np.minimum(boxes[3], north) - np.maximum(boxes[1], south)
            tolerance = 0.5 * max(east - west, north - south) / side
            area = (east - west) * (north - south)
            matches += [
                (items[index], round(float(widths[index] * heights[index] / area), 6))
                for index in np.flatnonzero((widths > tolerance) & (heights > tolerance))
            ]
        return sorted(matches, key=lambda match: -match[1])
