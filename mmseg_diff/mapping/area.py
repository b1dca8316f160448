"""An area of interest on a raster's grid."""

import hashlib
import math
from pathlib import Path

import numpy as np
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.polygon_file import open_polygons
from mmseg_diff.geo.labels.polygon_grid import PolygonGrid
from mmseg_diff.geo.raster.georeference import is_geodetic, is_georeferenced
from mmseg_diff.geo.raster.grid import RasterGrid
from mmseg_diff.imports import import_extra


def compute_area_fingerprint(path: Path) -> str:
    """Return a digest of the polygons, since a GIS touches the file that it displays."""
    file, shapely = open_polygons(path), import_extra("shapely", "vector")
    if not len(file.shapes):
        raise FileError(path, "has no polygons. Draw the area to map, and save the layer.")
    crs_text = file.crs.to_wkt() if file.crs else ""
    return hashlib.sha256(b"".join([crs_text.encode(), *shapely.to_wkb(file.shapes)])).hexdigest()


class Area:
    """The pixels of ``grid`` whose centres are inside any polygon of the file at ``path``."""

    def __init__(self, path: Path, grid: RasterGrid) -> None:
        self._shapely = shapely = import_extra("shapely", "vector")
        if is_geodetic(open_polygons(path).crs) and not is_georeferenced(grid):
            raise FileError(
                grid.name,
                f"has no georeference, so the area {path} has no position on it. Georeference "
                "the image, or omit --area.",
            )
        self._polygons = PolygonGrid(path, grid)
        shapes = shapely.make_valid(self._polygons.shapes, method="structure", keep_collapsed=False)
        self._tree = shapely.STRtree(shapes)

    def _build_box(self, window: Window) -> object:
        (top, bottom), (left, right) = window.toranges()
        return self._shapely.box(left, top, right, bottom)

    def intersects(self, window: Window) -> bool:
        return bool(self._tree.query(self._build_box(window), "intersects").size)

    def crop_window(self, window: Window) -> Window | None:
        """Return the bounding window of the area inside ``window``, or None if there is none."""
        shapely, box = self._shapely, self._build_box(window)
        shapes = self._tree.geometries[self._tree.query(box, "intersects")]
        parts = shapely.get_parts(shapely.intersection(shapes, box))
        if not (parts := parts[shapely.area(parts) > 0]).size:
            return None
        left, top, right, bottom = (math.floor(x + 0.5) for x in shapely.total_bounds(parts))
        is_empty = left == right or top == bottom
        return None if is_empty else Window(left, top, right - left, bottom - top)

    def compute_mask(self, window: Window) -> np.ndarray:
        mask = np.zeros((window.height, window.width), np.uint8)
        self._polygons.burn(mask, window, np.ones(len(self._polygons.shapes), np.uint8))
        return mask.view(bool)

    def build_overlap_error(self) -> FileError:
        return self._polygons.build_overlap_error()
