"""Sample points with a reference class, from a vector file or a CSV file."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.io import DatasetReader

from mmseg_diff.errors import FileError, InputError
from mmseg_diff.geo.labels.class_table import read_table_legend
from mmseg_diff.geo.labels.polygon_file import open_polygons
from mmseg_diff.geo.labels.polygons import is_vector_file
from mmseg_diff.geo.legend import IGNORE, UNKNOWN, Legend, fold_name, is_fill_value, is_ignored_name
from mmseg_diff.geo.raster.align import format_extent
from mmseg_diff.geo.raster.georeference import Georeference, is_geodetic, is_georeferenced
from mmseg_diff.imports import import_extra
from mmseg_diff.limits import MAX_CLASSES
from mmseg_diff.scoring.layers import ClassLayer
from mmseg_diff.scoring.point_table import PointTable, read_point_table

logger = logging.getLogger(__name__)

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
# Attribute names are matched in snake case. A sample often lists the map's class too.
_REFERENCE_NAME = re.compile(r"(^|_)(ref|reference|truth|true|gt|actual|observed|gr?nd_?truth)")
_MAP_NAME = re.compile(r"(^|_)(map|mapped|pred[a-z]*|strat[a-z]+|classified|rastervalu)(_|$)")
_CLASS_NAME = re.compile(r"class|label|categor|cover|land_?use|lulc|(^|_)(lc|code|type|value)(_|$)")
_IDENTIFIER_NAME = re.compile(r"(^|_)(f?id|objectid|plotid|sampleid|index|date|z)(_|$)|^$")


class SamplePoints:
    """The points of one file.

    Args:
        table: A class table, which must list every code of the points.
        prefers_names: Of a code and a name for the same classes, read the name.

    Attributes:
        classes: Each point's index in ``layer.legend``, or ``IGNORE`` if it has no class.
    """

    def __init__(
        self,
        path: Path,
        points: PointTable,
        table: Path | None,
        attribute: str | None,
        prefers_names: bool,
    ) -> None:
        self._path, self._coordinates, self._crs = path, points.coordinates, points.crs
        attribute = attribute or _choose_attribute(path, points.attributes, prefers_names)
        if attribute not in points.attributes:
            raise FileError(
                path, f"has no attribute {attribute!r}. Use one of {list(points.attributes)}."
            )
        codes = points.attributes[attribute]
        legend = read_table_legend(table) if table else _build_legend(path, attribute, codes)
        self.layer = ClassLayer(path, legend, has_table=bool(table))
        self.classes = np.array([legend.decode_attribute(code) for code in codes], np.uint8)
        if unknown_codes := {codes[index] for index in np.flatnonzero(self.classes == UNKNOWN)}:
            raise FileError(
                table or path,
                f"lacks {sorted(unknown_codes, key=str)[:8]}, found in {attribute!r} of {path}. "
                "Add a row for each, with a class name or the name 'ignore'.",
            )
        source = f", with the classes of {table}" if table else ""
        logger.info(f"The reference is {len(codes):,} points, classed by {attribute!r}{source}.")
        if unlabelled_count := np.count_nonzero(self.classes == IGNORE):
            logger.warning(f"{unlabelled_count:,} of the points have no class, and are not scored.")

    def locate(self, grid: DatasetReader) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the points in ``grid``, and their (N, 2) columns and rows."""
        if is_geodetic(self._crs) and not is_georeferenced(grid):
            raise FileError(
                grid.name,
                f"has no georeference, so the points of {self._path} cannot be placed on it. "
                "Georeference it, or give the points' pixel columns and rows as x and y.",
            )
        georeference, points = Georeference(grid), self._coordinates[:, None]
        # Distant points may be outside the domain of the grid's projection.
        boxes = np.array(georeference.compute_extent_boxes(self._crs))
        margins = 0.05 * (boxes[:, 2:] - boxes[:, :2])
        is_near = (points >= boxes[:, :2] - margins) & (points <= boxes[:, 2:] + margins)
        indices = np.flatnonzero(is_near.all(2).any(1))
        if not indices.size:
            return indices, np.empty((0, 2))
        pixels = georeference.convert_to_pixels(self._coordinates[indices], self._crs)
        is_inside = ((pixels >= 0) & (pixels < grid.shape[::-1])).all(1)
        return indices[is_inside], pixels[is_inside]

    def build_overlap_error(self, grid: DatasetReader) -> FileError:
        georeference = Georeference(grid)
        bounds = (*self._coordinates.min(0), *self._coordinates.max(0))
        return FileError(
            self._path,
            f"({format_extent(bounds, self._crs)}) has no point in {grid.name} "
            f"({format_extent(georeference.compute_extent_boxes()[0], georeference.crs)}). "
            "Check the order of the coordinates, and pass their CRS with --crs.",
        )


def read_points(path: Path, crs: str | None) -> PointTable | None:
    """Return the points in ``path``, or None if it is another kind of reference.

    Args:
        crs: It overrides the CRS that the file declares or implies.
    """
    try:
        given_crs = CRS.from_user_input(crs) if crs else None
    except CRSError as error:
        raise InputError(f"--crs {crs} is not a CRS. Use a code such as EPSG:4326.") from error
    points = None
    if path.is_file() and path.suffix.lower() in _TABLE_SUFFIXES:
        points = read_point_table(path, bool(given_crs and given_crs.is_projected))
    elif path.is_file() and is_vector_file(path):
        shapely = import_extra("shapely", "vector")
        file = open_polygons(path, keeps_points_and_lines=True)
        if len(file.shapes) and not shapely.get_dimensions(file.shapes).any():
            points = PointTable(shapely.get_coordinates(file.shapes), file.crs, file.attributes)
    if points is None and crs:
        raise FileError(path, "holds no sample points, so --crs does not apply. Omit it.")
    return points and points._replace(crs=given_crs or points.crs)


def _choose_attribute(path: Path, columns: Mapping[str, list[Any]], prefers_names: bool) -> str:
    """Return the attribute with the reference class, or raise if several may be that."""
    keys = {
        name: re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).casefold()
        for name, codes in columns.items()
        if any(code is not None for code in codes)
        and not any(re.fullmatch(r"-?\d+[.,]\d+", str(code)) for code in set(codes))
    }
    names = [name for name, key in keys.items() if not _MAP_NAME.search(key)]
    names = (
        [name for name in names if _REFERENCE_NAME.search(keys[name])]
        or [name for name in names if _CLASS_NAME.search(keys[name])]
        or [name for name in names if not _IDENTIFIER_NAME.search(keys[name])]
    )
    # A code and its name are one choice, if they group the points alike.
    combinations = set(zip(*(columns[name] for name in names), strict=True))
    if not names or any(len(set(columns[name])) != len(combinations) for name in names):
        raise FileError(
            path,
            f"has the attributes {list(columns)}. Select the one that holds each point's "
            "reference class with --attribute.",
        )
    return max(names, key=lambda n: any(type(c) is str for c in columns[n]) == prefers_names)


def _build_legend(path: Path, attribute: str, codes: Sequence[Any]) -> Legend:
    """A legend needs two classes, so points of one class get a second that has no point."""
    if set(codes) - {None} == {0, 255}:
        return Legend(["background", "foreground"], values=[0, 255], ignore=())
    distinct_codes = [
        code
        for code in dict.fromkeys(codes)
        if code is not None
        and not (is_ignored_name(code) if isinstance(code, str) else is_fill_value(code))
    ]
    if not 1 <= len(distinct_codes) <= MAX_CLASSES:
        raise FileError(
            path,
            f"has {len(distinct_codes):,} classes in {attribute!r}, and 1 to {MAX_CLASSES} are "
            "allowed. Choose another --attribute.",
        )
    if all(isinstance(code, int) for code in distinct_codes):
        values = sorted(distinct_codes) + [distinct_codes[0] + 1] * (len(distinct_codes) == 1)
        return Legend([f"class {value}" for value in values], values=values)
    names = sorted({fold_name(str(code)): str(code) for code in distinct_codes}.values())
    return Legend(names + [f"not {names[0]}"] * (len(names) == 1))
