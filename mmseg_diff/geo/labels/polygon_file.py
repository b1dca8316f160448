"""The polygons and attributes of a vector file."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.crs import CRS

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.polygon_index import PolygonIndex
from mmseg_diff.geo.raster.georeference import get_longitude_period
from mmseg_diff.geo.vector_files import alias_vector_path
from mmseg_diff.imports import import_extra

BUFFER_REMEDY = "Give them a width with the Buffer tool of QGIS, or with ST_Buffer in ogr2ogr."


class PolygonFile:
    """A layer of a vector file, with each multi-part feature split into its parts.

    Args:
        keeps_points_and_lines: Put those in ``shapes`` too.
        layer: Its name. Without one, the file must have a single layer.

    Attributes:
        shapes: The polygons, in file order.
        attributes: For each attribute, one value for each of ``shapes``.
        omitted_dimensions: 0 for each feature with points, and 1 for each with lines.
        omitted_attributes: For each attribute, one value for each of those features.
    """

    def __init__(
        self, path: Path, keeps_points_and_lines: bool = False, layer: str | None = None
    ) -> None:
        self.path = path
        self._shapely = shapely = import_extra("shapely", "vector")
        meta, geometries, columns = _read_layer(path, layer)
        parts = shapely.from_wkb(geometries, on_invalid="fix")
        features = np.arange(len(parts))
        while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
            parts, parents = shapely.get_parts(parts, return_index=True)
            features = features[parents]
        dimensions = np.where(shapely.is_empty(parts), -1, shapely.get_dimensions(parts))
        is_kept = dimensions >= (0 if keeps_points_and_lines else 2)
        is_omitted = (dimensions >= 0) & ~is_kept
        if is_omitted.any() and not is_kept.any():
            raise FileError(path, f"contains only points or lines. {BUFFER_REMEDY}")
        omitted_features, first_parts = np.unique(features[is_omitted], return_index=True)
        self.crs = CRS.from_user_input(meta["crs"]) if meta["crs"] else None
        self.shapes = parts[is_kept]
        self._unwrap_longitudes()
        self.omitted_dimensions: list[int] = dimensions[is_omitted][first_parts].tolist()
        self.attributes, self.omitted_attributes = (
            {
                name: [_normalise_attribute(value) for value in column[indices].tolist()]
                for name, column in zip(meta["fields"].tolist(), columns, strict=True)
            }
            for indices in (features[is_kept], omitted_features)
        )
        self.index = PolygonIndex(self.shapes)

    def _unwrap_longitudes(self) -> None:
        """Make polygons contiguous that cross the antimeridian without being split there."""
        if not (period := get_longitude_period(self.crs)):
            return
        west, _, east, _ = self._shapely.bounds(self.shapes).T
        for index in np.flatnonzero(east - west > 0.9 * period):
            shape = self._shapely.transform(
                self.shapes[index], lambda xy: np.column_stack([xy[:, 0] % period, xy[:, 1]])
            )
            if 0 < shape.bounds[2] - shape.bounds[0] < 0.1 * period:
                self.shapes[index] = shape

    @cached_property
    def bounds(self) -> tuple[float, float, float, float]:
        """The layer's extent, which is NaN if it has no polygons."""
        return tuple(self._shapely.total_bounds(self.shapes if len(self.shapes) else None))

    @cached_property
    def hull(self) -> Any:
        return self._shapely.convex_hull(self._shapely.geometrycollections(self.shapes))

    def measure_areas(self) -> tuple[float, float]:
        """Return the total area of the polygons, and the area of their convex hull."""
        return float(self._shapely.area(self.shapes).sum()), self.hull.area


def open_polygons(
    path: str | Path, keeps_points_and_lines: bool = False, layer: str | None = None
) -> PolygonFile:
    """Open ``path`` through an LRU cache, since many scenes may share one file."""
    if not Path(path).is_file():
        raise FileError(path, "is not a file. Check the path.")
    versions = tuple(file.stat().st_mtime_ns for file in list_vector_files(Path(path)))
    return _open_polygons_cached(Path(path), keeps_points_and_lines, layer, versions)


def list_vector_files(path: Path) -> list[Path]:
    """Return ``path`` and its companions: a Shapefile's tables, or a GeoPackage's pending edits."""
    companions = [path.with_name(f"{path.name}-wal")]
    if path.suffix.lower() == ".shp":
        suffixes = (".dbf", ".prj", ".cpg")
        companions = [path.with_suffix(name) for s in suffixes for name in (s, s.upper())]
    return [path, *(file for file in companions if file.is_file() and file.stat().st_size)]


@lru_cache(maxsize=8)
def _open_polygons_cached(
    path: Path, keeps_points_and_lines: bool, layer: str | None, versions: tuple[int, ...]
) -> PolygonFile:
    return PolygonFile(path, keeps_points_and_lines, layer)


def list_layers(path: Path) -> list[str]:
    """Return the names of the layers that have geometries."""
    with _open_vector_file(path) as (pyogrio, alias):
        return [name for name, kind in pyogrio.list_layers(alias) if kind is not None]


def _read_layer(
    path: Path, layer: str | None
) -> tuple[dict[str, Any], np.ndarray, list[np.ndarray]]:
    if len(layers := [layer] if layer else list_layers(path)) != 1:
        raise FileError(path, f"has the layers {layers}. Export the one with the labels.")
    with _open_vector_file(path) as (pyogrio, alias):
        meta, _, geometries, columns = pyogrio.raw.read(alias, layer=layers[0], force_2d=True)
    return meta, geometries, columns


@contextmanager
def _open_vector_file(path: Path) -> Iterator[tuple[Any, Any]]:
    pyogrio = import_extra("pyogrio", "vector")
    try:
        with alias_vector_path(path) as alias:
            yield pyogrio, alias
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise FileError(path, f"is not a vector file ({error}). Export it again.") from error


def _normalise_attribute(value: Any) -> int | str | None:
    """Convert 3, 3.0 and "3" to the same integer, and an empty value to None."""
    is_missing = value is None or (isinstance(value, float) and np.isnan(value))
    text = "" if is_missing else str(value).strip()
    digits = text.removesuffix(".0")
    return int(digits) if digits.removeprefix("-").isdecimal() else text or None
