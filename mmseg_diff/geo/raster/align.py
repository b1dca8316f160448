"""Alignment of a second raster to an image's grid.

``Georeference(image)`` aligns anything else: ``compute_extent_boxes(crs)`` returns the boxes that
the image covers in ``crs``, and ``convert_to_pixels(points, crs)`` maps vertices to its pixels.
"""

import math
from functools import cached_property

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.enums import Resampling
from rasterio.io import DatasetReader
from rasterio.warp import reproject
from rasterio.windows import Window
from rasterio.windows import transform as window_transform
from scipy.ndimage import map_coordinates

from mmseg_diff.errors import FileError
from mmseg_diff.geo.raster.georeference import (
    Bounds,
    Georeference,
    format_crs,
    get_longitude_period,
    is_georeferenced,
    sample_window_points,
    unwrap,
)
from mmseg_diff.geo.raster.io import format_size
from mmseg_diff.geo.raster.windows import get_full_window

# GDAL's warper requires a CRS. Where no reprojection is needed, any gives the same result.
_FALLBACK_CRS = CRS.from_epsg(3857)
_LATTICE_STEP = 16


def compute_bounds(transform: Affine, window: Window) -> Bounds:
    """Return the bounding box of ``window`` under ``transform``, which may rotate it."""
    (top, bottom), (left, right) = window.toranges()
    xs, ys = zip(*(transform * (x, y) for x in (left, right) for y in (top, bottom)), strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def format_extent(bounds: Bounds, crs: CRS | None) -> str:
    west, south, east, north = bounds
    return f"x {west:.8g} to {east:.8g}, y {south:.8g} to {north:.8g}, {format_crs(crs)}"


class NoOverlapError(FileError):
    """A raster lies wholly outside the image."""


class Alignment:
    """Maps ``source`` to the grid of ``image``: pixel for pixel (``is_direct``), or by a warp.

    Args:
        same_grid: Match pixels regardless of the georeference, as benchmarks require.
        size_tolerance: The maximum size difference in pixels of directly matched rasters.
    """

    def __init__(
        self,
        source: DatasetReader,
        image: DatasetReader,
        same_grid: bool = False,
        size_tolerance: int = 0,
    ) -> None:
        self.source, self.image = source, image
        sizes_match = (
            max(abs(source.height - image.height), abs(source.width - image.width))
            <= size_tolerance
        )
        if same_grid or not (is_georeferenced(source) and is_georeferenced(image)):
            if not sizes_match:
                raise FileError(
                    source.name,
                    f"is {format_size(source)} but {image.name} is "
                    f"{format_size(image)}. Give them the same size, or a georeference each.",
                )
            self.is_direct, self.coverage = True, 1.0
            return
        self._source_reference, self._image_reference = Georeference(source), Georeference(image)
        self.is_direct = sizes_match and self._is_same_grid()
        self.coverage = 1.0 if self.is_direct else self._compute_coverage()

    def _is_same_grid(self) -> bool:
        source, image = self._source_reference, self._image_reference
        if source.transform is None or image.transform is None:
            # A transform fitted to GCPs or RPCs, or a second fit, only approximates them.
            tolerance = 0.05 * max(image.shape)
        else:
            tolerance = 0.05
            if source.transform == image.transform and (
                source.crs == image.crs or source.is_off_globe or image.is_off_globe
            ):
                return True
        corners = sample_window_points(get_full_window(image.shape), 2)
        try:
            source_corners = self._convert_to_source(corners)
        except FileError:  # Equal coordinates identify the grid even if the CRS is unusable.
            source_corners = source.convert_to_pixels(image.convert_to_ground(corners))
        return bool(np.hypot(*(source_corners - corners).T).max() < tolerance)

    def _convert_to_source(self, image_pixels: np.ndarray) -> np.ndarray:
        return self._source_reference.convert_to_pixels(
            self._image_reference.convert_to_ground(image_pixels), self._image_reference.crs
        )

    def _compute_footprint(self, window: Window) -> Bounds:
        """Return the bounding box of an image window, in source pixel coordinates."""
        pixels = self._convert_to_source(sample_window_points(window))
        (left, top), (right, bottom) = pixels.min(0).tolist(), pixels.max(0).tolist()
        source = self._source_reference
        if source.transform and (period := get_longitude_period(source.crs)):
            pixel_width = abs(source.transform.a)
            if min(right - left, self.source.width) * pixel_width > period / 2:
                left, right = 0, self.source.width  # It includes both ends of a global raster.
        return left, top, right, bottom

    def _compute_coverage(self) -> float:
        left, top, right, bottom = self._compute_footprint(get_full_window(self.image.shape))
        width = min(right, self.source.width) - max(left, 0)
        height = min(bottom, self.source.height) - max(top, 0)
        if not (width > 0 and height > 0):
            raise self._build_overlap_error()
        return width * height / ((right - left) * (bottom - top))

    def _build_overlap_error(self) -> FileError:
        source, image = (
            format_extent(reference.compute_extent_boxes()[0], reference.crs)
            for reference in (self._source_reference, self._image_reference)
        )
        return NoOverlapError(
            self.source.name,
            f"({source}) covers none of {self.image.name} ({image}). "
            "Check that the two files belong together.",
        )

    def get_source_window(self, window: Window) -> Window | None:
        """Return the source window that a warp to ``window`` reads, or None if it is empty."""
        left, top, right, bottom = self._compute_footprint(window)
        # The height bounds the margin of a footprint that spans a global raster.
        margin = 2 + math.ceil(min((right - left) / window.width, bottom - top))
        left, top = max(math.floor(left) - margin, 0), max(math.floor(top) - margin, 0)
        right = min(math.ceil(right) + margin, self.source.width)
        bottom = min(math.ceil(bottom) + margin, self.source.height)
        if right <= left or bottom <= top:
            return None
        return Window(left, top, right - left, bottom - top)

    def warp(
        self,
        values: np.ndarray,
        source_window: Window,
        window: Window,
        resampling: Resampling,
        nodata: float,
    ) -> np.ndarray:
        """Resample ``values``, which cover ``source_window``, to the image's ``window``."""
        source, image = self._source_reference, self._image_reference
        if source.transform is None or image.transform is None or self._needs_wrapping:
            return self._interpolate(values, source_window, window, resampling, nodata)
        source_crs, image_crs = (
            (source.crs, image.crs) if source.needs_reprojection(image.crs) else [_FALLBACK_CRS] * 2
        )
        scale = Affine.scale(
            source_window.width / values.shape[1], source_window.height / values.shape[0]
        )
        out = np.full((window.height, window.width), nodata, values.dtype)
        reproject(
            values,
            out,
            src_transform=window_transform(source_window, source.transform) * scale,
            src_crs=source_crs,
            src_nodata=nodata,
            dst_transform=window_transform(window, image.transform),
            dst_crs=image_crs,
            dst_nodata=nodata,
            resampling=resampling,
            # Otherwise the kernel's width, and so the result, would depend on the window.
            XSCALE=1,
            YSCALE=1,
        )
        return out

    @cached_property
    def _needs_wrapping(self) -> bool:
        """Whether the source's longitudes differ by a full turn from some of the image's."""
        source, window = self._source_reference, get_full_window(self.image.shape)
        if not (period := get_longitude_period(source.crs)):
            return False
        points = self._image_reference.convert_to_ground(
            sample_window_points(window, 2), source.crs
        )
        xs = [*points[:, 0], *source.convert_to_ground(source.convert_to_pixels(points))[:, 0]]
        return bool(np.ptp(xs) > period / 2)

    def _interpolate(
        self,
        values: np.ndarray,
        source_window: Window,
        window: Window,
        resampling: Resampling,
        nodata: float,
    ) -> np.ndarray:
        """Warp where GDAL cannot: by nearest neighbour, or else bilinearly."""
        columns, rows = self._compute_source_coordinates(window)
        columns = (columns - source_window.col_off) * values.shape[1] / source_window.width
        rows = (rows - source_window.row_off) * values.shape[0] / source_window.height
        is_inside = (rows >= 0) & (rows < values.shape[0]) & (columns >= 0)
        is_inside &= columns < values.shape[1]
        rows, columns = rows[is_inside], columns[is_inside]
        samples = values[rows.astype(int), columns.astype(int)]
        if resampling == Resampling.bilinear:
            is_valid = (values == values) & (values != nodata)
            total, weight = (
                map_coordinates(layer, [rows - 0.5, columns - 0.5], float, order=1, mode="nearest")
                for layer in (np.where(is_valid, values, 0), is_valid.astype(np.float32))
            )
            has_value = (samples == samples) & (samples != nodata)
            samples[has_value] = total[has_value] / weight[has_value]
        out = np.full((window.height, window.width), nodata, values.dtype)
        out[is_inside] = samples
        return out

    def _compute_source_coordinates(self, window: Window) -> np.ndarray:
        """Return the source (column, row) of each pixel centre, with shape (2, height, width).

        They are interpolated in a lattice that is fixed to the image, and not to the window.
        """
        ranges = [np.arange(*limits) / _LATTICE_STEP for limits in window.toranges()]
        rows, columns = (np.arange(int(r[0]), int(r[-1]) + 2) for r in ranges)
        nodes = np.stack(np.meshgrid(columns, rows), -1) * _LATTICE_STEP + 0.5
        source_nodes = self._convert_to_source(nodes.reshape(-1, 2)).reshape(nodes.shape)
        source = self._source_reference
        period = get_longitude_period(source.crs)
        column_period = period / abs(source.transform.a) if period and source.transform else None
        if column_period:
            source_nodes[..., 0] = unwrap(
                source_nodes[..., 0], source_nodes[0, 0, 0], column_period
            )
        positions = np.meshgrid(ranges[0] - rows[0], ranges[1] - columns[0], indexing="ij")
        coordinates = np.stack(
            [map_coordinates(source_nodes[..., axis], positions, order=1) for axis in (0, 1)]
        )
        coordinates[0] = unwrap(coordinates[0], self.source.width / 2, column_period)
        return coordinates
