"""Polygons in an image's pixel coordinates, rasterised window by window."""

from pathlib import Path

import numpy as np
from affine import Affine
from rasterio.features import rasterize
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.polygon_file import open_polygons
from mmseg_diff.geo.labels.polygon_index import PolygonIndex
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.raster.align import format_extent
from mmseg_diff.geo.raster.georeference import Georeference, is_geodetic, is_georeferenced
from mmseg_diff.imports import import_extra

# Polygons that overhang a tile's edge extend the layer's extent into its neighbour.
_EXTENT_MARGIN = 0.05


class PolygonGrid:
    """The polygons of the file at ``path`` that are near ``image``, in its pixel coordinates.

    Attributes:
        shapes: Those polygons, which are exact only within the image.
        file_indices: The index of each in ``file.shapes``.
    """

    def __init__(self, path: str | Path, image: DatasetReader) -> None:
        self._shapely = import_extra("shapely", "vector")
        self.file = file = open_polygons(path)
        if is_geodetic(file.crs) and not is_georeferenced(image):
            raise FileError(
                image.name,
                f"has no georeference, so the polygons of {path} cannot be placed on "
                "it. Georeference the image, or give labels as a raster of the same size.",
            )
        self._reference = reference = Georeference(image)
        self.file_indices, self.shapes = file.index.query(reference.compute_extent_boxes(file.crs))
        if self.shapes.size:
            self.shapes = self._shapely.transform(
                self.shapes, lambda points: reference.convert_to_pixels(points, file.crs)
            )
        self._index = PolygonIndex(self.shapes)

    def burn(self, out: np.ndarray, window: Window, values: np.ndarray) -> None:
        """Set the pixels of ``out`` that each of ``shapes`` covers to its item of ``values``."""
        (top, bottom), (left, right) = window.toranges()
        indices, shapes = self._index.query([(left, top, right, bottom)])
        if indices.size:
            pairs = zip(shapes, values[indices].tolist(), strict=True)
            rasterize(pairs, out=out, transform=Affine.translation(left, top))

    def is_touched(self) -> bool:
        """Whether a polygon reaches into the image, and does not merely share its edge."""
        height, width = self._reference.shape
        interior = self._shapely.box(0.49, 0.49, width - 0.49, height - 0.49)
        return bool(self._shapely.intersects(interior, self.shapes).any())

    def is_within_extent(self) -> bool:
        """Whether the image, without its margins, meets the bounding box of the whole layer."""
        size = np.array(self._reference.shape[::-1])
        window = Window(*size * _EXTENT_MARGIN, *size * (1 - 2 * _EXTENT_MARGIN))
        boxes = np.array(self._reference.compute_extent_boxes(self.file.crs, window))
        overlaps = (boxes[:, :2] <= self.file.bounds[2:]) & (boxes[:, 2:] >= self.file.bounds[:2])
        return bool(overlaps.all(1).any())

    def build_overlap_error(self) -> FileError:
        file, reference = self.file, self._reference
        return FileError(
            file.path,
            f"({format_extent(file.bounds, file.crs)}) covers none of {reference.name} "
            f"({format_extent(reference.compute_extent_boxes()[0], reference.crs)}). "
            "Check the CRS of each.",
        )


class LabelledArea:
    """The polygons outside which an image is unlabelled."""

    def __init__(self, path: Path, image: DatasetReader) -> None:
        self._grid, self._image_name = PolygonGrid(path, image), image.name
        if not len(self._grid.file.shapes):
            raise FileError(path, "has no polygons. Draw the labelled area, or remove the file.")
        self._values = np.ones(len(self._grid.shapes), np.uint8)

    def ignore_outside(self, classes: np.ndarray, window: Window) -> None:
        is_inside = np.zeros(classes.shape, np.uint8)
        self._grid.burn(is_inside, window, self._values)
        classes[is_inside == 0] = IGNORE

    def list_notes(self) -> list[str]:
        if self._grid.is_touched():
            return []
        return [f"{self._image_name} is outside {self._grid.file.path}, so it is unlabelled."]
