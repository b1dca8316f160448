"""The mapping between a raster's pixels and the ground: a transform, GCPs or RPCs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.io import DatasetReader
from rasterio.transform import GCPTransformer, RPCTransformer
from rasterio.warp import transform as transform_points
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.raster.windows import get_full_window

Bounds = tuple[float, float, float, float]

_MAX_AFFINE_RESIDUAL = 0.25  # in pixels, as in GDALGCPsToGeoTransform
_WEB_MERCATOR_PERIOD = 2 * math.pi * 6_378_137


def is_georeferenced(raster: DatasetReader) -> bool:
    return not raster.transform.is_identity or len(raster.gcps[0]) >= 3 or bool(raster.rpcs)


def is_geodetic(crs: CRS | None) -> bool:
    """Whether ``crs`` is tied to a datum, unlike a LOCAL_CS."""
    return bool(crs and (crs.is_projected or crs.is_geographic))


def get_longitude_period(crs: CRS | None) -> float | None:
    """Return the x interval after which ``crs`` repeats, or None if it does not."""
    if crs and crs.is_geographic:
        return round(2 * math.pi / crs.units_factor[1], 6)
    return _WEB_MERCATOR_PERIOD if crs and '"EPSG","3857"' in crs.wkt else None


def unwrap(xs: np.ndarray, centre: float, period: float | None) -> np.ndarray:
    """Shift ``xs`` by multiples of ``period`` to within half a period of ``centre``."""
    return xs - period * np.round((xs - centre) / period) if period else xs


class Georeference:
    """Converts (N, 2) arrays between pixel coordinates (column, row) and ground coordinates.

    A ``crs`` parameter names the CRS of the ground coordinates. If it or the raster's own is
    missing or local, both are taken to be the same. Longitudes wrap at the antimeridian.

    Attributes:
        crs: The CRS of the transform, the GCPs or the RPCs.
        transform: None if the mapping is not affine. The identity if there is no georeference.
    """

    def __init__(self, raster: DatasetReader) -> None:
        self.name, self.shape = raster.name, raster.shape
        self.crs: CRS | None = raster.crs
        self.transform: Affine | None = raster.transform
        self._create_transformer: Callable[[], Any]
        self._elevation = 0.0
        if not raster.transform.is_identity:
            return
        gcps, gcp_crs = raster.gcps
        if len(gcps) >= 3:
            self.crs = gcp_crs or raster.crs
            self._fit_gcps(gcps)
        elif rpcs := raster.rpcs:
            self.crs, self.transform, self._elevation = CRS.from_epsg(4326), None, rpcs.height_off
            self._create_transformer = lambda: RPCTransformer(rpcs, RPC_PIXEL_ERROR_THRESHOLD=0.01)

    def _fit_gcps(self, gcps: list[GroundControlPoint]) -> None:
        pixels = np.array([(point.col, point.row, 1) for point in gcps], float)
        ground = np.array([(point.x, point.y) for point in gcps], float)
        ground[:, 0] = unwrap(ground[:, 0], ground[0, 0], get_longitude_period(self.crs))
        coefficients, _, rank, _ = np.linalg.lstsq(pixels, ground)
        transform = Affine(*coefficients.T.ravel())
        if rank < 3 or transform.is_degenerate:
            raise FileError(self.name, "has collinear control points. Georeference it again.")
        residual = np.abs(_apply_affine(~transform, ground) - pixels[:, :2]).max()
        # Like gdalwarp, fit a second-order polynomial if the points determine one.
        x, y = (pixels[:, :2] / self.shape[::-1]).T
        is_determined = np.linalg.matrix_rank([x**0, x, y, x * x, x * y, y * y]) == 6
        self.transform = None if residual > _MAX_AFFINE_RESIDUAL and is_determined else transform
        unwrapped = [
            GroundControlPoint(row, column, x, y)
            for (column, row, _), (x, y) in zip(pixels, ground, strict=True)
        ]
        self._create_transformer = lambda: GCPTransformer(unwrapped)

    @property
    def is_off_globe(self) -> bool:
        """Whether the CRS is in degrees and the coordinates are not."""
        period = get_longitude_period(self.crs)
        return bool(period and self.transform and abs(self.transform.f) > period)

    def needs_reprojection(self, crs: CRS | None) -> bool:
        return is_geodetic(crs) and is_geodetic(self.crs) and crs != self.crs

    def convert_to_ground(self, pixels: np.ndarray, crs: CRS | None = None) -> np.ndarray:
        if self.transform is not None:
            points = _apply_affine(self.transform, pixels)
        else:
            with self._create_transformer() as transformer:
                elevations = np.full(len(pixels), self._elevation)
                points = np.column_stack(
                    transformer.xy(pixels[:, 1], pixels[:, 0], elevations, offset="ul")
                )
        return self._reproject(points, self.crs, crs) if self.needs_reprojection(crs) else points

    def convert_to_pixels(self, points: np.ndarray, crs: CRS | None = None) -> np.ndarray:
        if self.needs_reprojection(crs):
            points = self._reproject(points, crs, self.crs)
        if period := get_longitude_period(self.crs):
            centre = self.convert_to_ground(np.array([self.shape[::-1]]) / 2)[0, 0]
            points = np.column_stack([unwrap(points[:, 0], centre, period), points[:, 1]])
        if self.transform is not None:
            return _apply_affine(~self.transform, points)
        with self._create_transformer() as transformer:
            elevations = np.full(len(points), self._elevation)
            rows, columns = transformer.rowcol(*points.T, elevations, op=np.positive)
        return np.column_stack([columns, rows])

    def compute_extent_boxes(
        self, crs: CRS | None = None, window: Window | None = None
    ) -> list[Bounds]:
        """Return boxes in ``crs`` that cover ``window``, by default the whole raster.

        A periodic CRS has one box for each repetition between 180 degrees west and 360 east.
        The first is nearest to the prime meridian.
        """
        window = window or get_full_window(self.shape)
        points = self.convert_to_ground(sample_window_points(window), crs)
        period = get_longitude_period(crs if is_geodetic(crs) else self.crs)
        xs, ys = unwrap(points[:, 0], points[0, 0], period), points[:, 1]
        west, south, east, north = map(float, (xs.min(), ys.min(), xs.max(), ys.max()))
        if not period:
            return [(west, south, east, north)]
        boxes = [
            (west + shift, south, east + shift, north)
            for shift in (0, -period, period)
            if not shift or (west + shift < period and east + shift > -period / 2)
        ]
        return sorted(boxes, key=lambda box: abs(box[0] + box[2]))

    def _reproject(self, points: np.ndarray, source: CRS | None, target: CRS | None) -> np.ndarray:
        try:
            return np.column_stack(transform_points(source, target, *points.T))
        except Exception as error:  # PROJ's errors have no public class.
            raise FileError(
                self.name,
                f"has a CRS that cannot be converted: from {format_crs(source)} to "
                f"{format_crs(target)}. Assign it, and the files that go with it, their correct "
                "CRS with gdal_edit -a_srs or ogr2ogr -a_srs.",
            ) from error


def _apply_affine(transform: Affine, points: np.ndarray) -> np.ndarray:
    return points @ np.array(transform.column_vectors[:2]) + transform.column_vectors[2]


def sample_window_points(window: Window, points_per_side: int = 9) -> np.ndarray:
    """Return a regular grid of (column, row) points that includes the corners of ``window``."""
    rows, columns = (np.linspace(start, stop, points_per_side) for start, stop in window.toranges())
    return np.stack(np.meshgrid(columns, rows), -1).reshape(-1, 2)


def format_crs(crs: CRS | None) -> str:
    epsg_code = crs.to_epsg() if crs else None
    return f"EPSG:{epsg_code}" if epsg_code else "a custom CRS" if crs else "no CRS"
