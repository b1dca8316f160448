"""A user's corrections: points, lines and polygons with a class, on an image's grid."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.features import rasterize
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.polygon_file import PolygonFile, list_layers, open_polygons
from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.raster.align import NoOverlapError, format_extent
from mmseg_diff.geo.raster.georeference import Georeference, is_georeferenced
from mmseg_diff.imports import import_extra

logger = logging.getLogger(__name__)


class Mark(NamedTuple):
    """A single-part geometry in an image's pixel coordinates, and inside that image."""

    shape: Any
    class_index: int

    def burn(self, classes: np.ndarray, window: Window) -> None:
        """Set the marked pixels of ``classes``, which covers ``window``. There is at least one."""
        transform = Affine.translation(window.col_off, window.row_off)
        shapes = [(s, self.class_index) for s in (self.shape, self.shape.representative_point())]
        rasterize(shapes, out=classes, transform=transform, all_touched=self.shape.area == 0)


def convert_to_marks(
    shape: Any, class_index: int, crs: CRS | None, reference: Georeference
) -> list[Mark]:
    """Return the parts of ``shape`` that are inside the image of ``reference``."""
    shapely = import_extra("shapely", "vector")
    shape = shapely.transform(shape, lambda points: reference.convert_to_pixels(points, crs))
    if not np.isfinite(shapely.get_coordinates(shape)).all():
        return []
    extent = shapely.box(0, 0, *np.subtract(reference.shape[::-1], 1e-6))
    parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(shape)))
    clipped, indices = shapely.get_parts(shapely.intersection(parts, extent), return_index=True)
    # A polygon that only touches the image leaves a line on its border.
    is_kept = ~shapely.is_empty(clipped) & (
        (shapely.area(clipped) > 0) | (shapely.area(parts[indices]) == 0)
    )
    return [Mark(part, class_index) for part in clipped[is_kept]]


def describe_classes(legend: Legend) -> str:
    codes = legend.values or range(len(legend.classes))
    return ", ".join(f"{name!r} ({code})" for name, code in zip(legend.classes, codes, strict=True))


class MarkFile:
    """The marks in all layers of a vector file, since a GIS needs a layer for each geometry type.

    Raises:
        FileError: If a feature has no class, or one that ``legend`` lacks.
    """

    def __init__(self, path: Path, legend: Legend) -> None:
        if not path.is_file():
            raise FileError(path, "is not a file. Pass the corrections as one vector file.")
        self.path = path
        layers = (open_polygons(path, True, name) for name in list_layers(path))
        self._layers = [(f, _decode_classes(f, legend)) for f in layers if len(f.shapes)]
        if not self._layers:
            logger.warning("%s has no marks. If they are open in a GIS, save the edits.", path)

    def __len__(self) -> int:
        return sum(len(classes) for _, classes in self._layers)

    def iterate_marks(self, image: DatasetReader) -> Iterator[Mark]:
        """Yield the marks inside ``image``, in file order."""
        shapely, reference = import_extra("shapely", "vector"), Georeference(image)
        for file, classes in self._layers:
            if is_georeferenced(image):
                boxes = reference.compute_extent_boxes(file.crs)
                indices = file.index.query(boxes)[0]
                shapes, crs = file.shapes[indices], file.crs
            else:  # QGIS draws an image that has no georeference below the x axis.
                indices, crs, signs = (
                    np.arange(len(classes)),
                    None,
                    (1, -1 if sum(file.bounds[1::2]) < 0 else 1),
                )
                shapes = shapely.transform(file.shapes, lambda points, signs=signs: points * signs)
            for index, shape in zip(indices, shapes, strict=True):
                yield from convert_to_marks(shape, classes[index], crs, reference)

    def build_overlap_error(self, image: DatasetReader) -> NoOverlapError:
        file, reference = self._layers[0][0], Georeference(image)
        return NoOverlapError(
            self.path,
            f"({format_extent(file.bounds, file.crs)}) has only marks that lie outside "
            f"{image.name} ({format_extent(reference.compute_extent_boxes()[0], reference.crs)}). "
            "Check the CRS of each, and that the files belong together.",
        )


def _decode_classes(file: PolygonFile, legend: Legend) -> list[int]:
    names = {name.casefold(): name for name in file.attributes}
    attribute = names.get("class") or names.get((legend.attribute or "").casefold())
    if attribute is None:
        raise FileError(
            file.path,
            f"has the attributes {list(file.attributes)}. Add one called 'class', with the name or "
            f"code of each mark's class: {describe_classes(legend)}.",
        )
    codes = file.attributes[attribute]
    indices = {code: legend.decode_attribute(code) for code in codes}
    if invalid_codes := [code for code, index in indices.items() if index >= len(legend.classes)]:
        texts = ["an empty value" if code is None else repr(code) for code in invalid_codes[:8]]
        raise FileError(
            file.path,
            f"has an unknown class in its attribute {attribute!r}: {', '.join(texts)}. Use a name "
            f"or code of the model's classes: {describe_classes(legend)}.",
        )
    return [indices[code] for code in codes]
