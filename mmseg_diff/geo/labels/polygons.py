"""Polygon labels, read as class indices on the image's grid."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.polygon_file import BUFFER_REMEDY
from mmseg_diff.geo.labels.polygon_grid import LabelledArea, PolygonGrid
from mmseg_diff.geo.legend import IGNORE, UNKNOWN, Legend

VECTOR_SUFFIXES = (".geojson", ".gpkg", ".shp", ".fgb", ".kml")


def is_vector_file(path: Path) -> bool:
    return path.suffix.lower() in VECTOR_SUFFIXES


class PolygonLabels:
    """Reads windows of class indices. Where polygons overlap, the later one takes precedence.

    Args:
        is_shared: The file serves many images, so it need not cover this one.
    """

    def __init__(
        self,
        path: str | Path,
        image: DatasetReader,
        legend: Legend,
        is_shared: bool,
        area: LabelledArea | None = None,
    ) -> None:
        self._grid = grid = PolygonGrid(path, image)
        self._legend, self._area, self._image_name = legend, area, image.name
        if len(grid.file.shapes) and not grid.shapes.size and not is_shared:
            raise grid.build_overlap_error()
        self._is_unlabelled = (
            is_shared and area is None and not (grid.is_within_extent() or grid.is_touched())
        )
        self._background = (
            IGNORE if legend.background is None or self._is_unlabelled else legend.background
        )
        self._codes = self._get_class_codes()
        class_by_code = {code: legend.decode_attribute(code) for code in set(self._codes)}
        self._classes = np.array([class_by_code[code] for code in self._codes], np.uint8)

    def _get_class_codes(self) -> list:
        legend, file, indices = self._legend, self._grid.file, self._grid.file_indices
        if not indices.size:
            return []
        if legend.attribute is None and len(legend.classes) == 2:
            return [legend.classes[legend.foreground]] * indices.size
        if legend.attribute not in file.attributes:
            raise FileError(
                file.path,
                f"has the attributes {list(file.attributes)}, but legend.attribute is "
                f"{legend.attribute!r}. Set it to the attribute that contains the class.",
            )
        return [file.attributes[legend.attribute][index] for index in indices]

    def read(self, window: Window) -> np.ndarray:
        classes = np.full((window.height, window.width), self._background, np.uint8)
        self._grid.burn(classes, window, self._classes)
        if self._area:
            self._area.ignore_outside(classes, window)
        return classes

    def list_notes(self) -> list[str]:
        """Report features that are not polygons, and an image that is left unlabelled."""
        file = self._grid.file
        notes = self._area.list_notes() if self._area else []
        if self._is_unlabelled:
            notes.append(
                f"{self._image_name} is outside the extent of {file.path}, so it is unlabelled. "
                "To count it as background, cover all labelled ground with polygons in "
                "labelled_area.gpkg in the data directory."
            )
        if file.omitted_dimensions:
            counts = " and ".join(
                f"{count:,} {('point', 'line')[dimension]}{'s' * (count > 1)}"
                for dimension, count in Counter(file.omitted_dimensions).items()
            )
            codes = Counter(file.omitted_attributes.get(self._legend.attribute or "", ()))
            names = ", ".join(repr(code) for code, _ in codes.most_common(5) if code is not None)
            notes.append(
                f"{file.path}: left out {counts}{names and f' of {names}'}, since labels must be "
                f"polygons. {BUFFER_REMEDY}"
            )
        return notes

    def count_unknown_codes(self) -> Counter[Any]:
        """Estimate the pixel count of each attribute value that is not in the legend."""
        counts: Counter[Any] = Counter()
        for index in np.flatnonzero(self._classes == UNKNOWN):
            counts[self._codes[index]] += round(self._grid.shapes[index].area)
        return counts
