"""An old map, read as labels are, in the classes of a model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.declared_legend import read_declared_legend
from mmseg_diff.geo.labels.marks import Mark, convert_to_marks, describe_classes
from mmseg_diff.geo.labels.polygon_file import PolygonFile, open_polygons
from mmseg_diff.geo.labels.polygon_grid import PolygonGrid
from mmseg_diff.geo.labels.polygons import PolygonLabels, is_vector_file
from mmseg_diff.geo.labels.rasters import RasterLabels
from mmseg_diff.geo.legend import IGNORE, UNKNOWN, Legend, format_codes
from mmseg_diff.geo.raster.align import Alignment, NoOverlapError
from mmseg_diff.geo.raster.georeference import Georeference, is_georeferenced
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.windows import iterate_blocks
from mmseg_diff.geo.survey.class_attribute import AttributeSurvey
from mmseg_diff.imports import import_extra

#: Between the polygons of a thematic layer, such as a cadastre: none of that layer's classes.
GAP = 253


class PriorReader:
    """Reads windows of class indices on an image's grid, with ``GAP`` and ``IGNORE``.

    Args:
        paths: One file, or several tiles.

    Attributes:
        allowed_classes: A (C, 256) table of the classes that agree with each value of ``read``.
        notes: The codes that are left out, because they are not classes of the model.

    Raises:
        NoOverlapError: If a file lies outside the image.
    """

    def __init__(self, paths: Sequence[Path], image: DatasetReader, legend: Legend) -> None:
        self._image, self._legend, class_count = image, legend, len(legend.classes)
        self.allowed_classes = np.eye(class_count, 256, dtype=bool)
        self.allowed_classes[:, class_count:] = True
        self.notes: list[str] = []
        self._layers: list[tuple[RasterLabels | PolygonLabels, np.ndarray]] = []
        self._gap_areas: list[Mark] = []
        for path in paths:
            is_vector = is_vector_file(path)
            (self._open_polygons if is_vector else self._open_raster)(path)

    def read(self, window: Window) -> np.ndarray:
        classes = np.full((window.height, window.width), IGNORE, np.uint8)
        for area in self._gap_areas:
            area.burn(classes, window)
        for labels, table in self._layers:
            values = labels.read(window)
            np.copyto(classes, table.take(values), where=values != IGNORE)
        return classes

    def _open_raster(self, path: Path) -> None:
        image, declared_legend = self._image, read_declared_legend(path)
        with open_raster(path, image) as raster:
            Alignment(raster, image)
            nodata = raster.nodata if raster.count == 1 else None
            is_partial = is_georeferenced(raster) and is_georeferenced(image)
        legend = declared_legend or self._legend
        labels = RasterLabels(
            path, image, legend, False, is_partial, by_value=bool(declared_legend)
        )
        names = declared_legend.classes if declared_legend else ()
        indices = [self._legend.decode_attribute(name) for name in names]
        table = _build_table(indices or range(len(legend.classes)))
        # In labels, the class takes precedence. Here that would report unmapped ground as changed.
        if nodata is not None and (index := legend.value_index.get(nodata, IGNORE)) != IGNORE:
            table[index] = IGNORE
            self.notes.append(
                f"{path} declares {nodata:g} as nodata, so it has no {legend.classes[index]!r}. If "
                "the value means that class, remove the declaration with gdal_edit -unsetnodata."
            )
        self._layers.append((labels, table))
        unknown_codes = [name for name, i in zip(names, indices, strict=True) if i == UNKNOWN]
        if unknown_codes := unknown_codes or list(labels.count_unknown_codes()):
            blocks = (table.take(labels.read(window)) for window in iterate_blocks(image.shape))
            has_classes = any((block != IGNORE).any() for block in blocks)
            self._report_unknown_codes(path, unknown_codes, has_classes)

    def _open_polygons(self, path: Path) -> None:
        file, class_count = open_polygons(path), len(self._legend.classes)
        if not len(file.shapes):
            return
        attribute = self._choose_attribute(file)
        legend = replace(self._legend, attribute=attribute, background=None)
        table = _build_table(range(class_count))
        if attribute:
            class_by_code = {c: legend.decode_attribute(c) for c in file.attributes[attribute]}
        else:
            class_by_code = {None: self._legend.foreground}
            table[legend.foreground] = self._legend.foreground
        indices = [index for index in set(class_by_code.values()) if index < class_count]
        unknown_codes = [code for code, index in class_by_code.items() if index == UNKNOWN]
        if unknown_codes:
            self._report_unknown_codes(path, unknown_codes, bool(indices))
        labels = PolygonLabels(path, self._image, legend, is_shared=True)
        self._layers.append((labels, table))
        grid, shapely = PolygonGrid(path, self._image), import_extra("shapely", "vector")
        if not (grid.is_touched() or grid.is_within_extent()):
            raise NoOverlapError(path, grid.build_overlap_error().reason)
        if indices and 2 * len(indices) <= class_count:
            self.allowed_classes[indices, GAP] = False
            reference = Georeference(self._image)
            for box in reference.compute_extent_boxes(file.crs):
                area = shapely.intersection(file.hull, shapely.box(*box))
                self._gap_areas += convert_to_marks(area, GAP, file.crs, reference)

    def _choose_attribute(self, file: PolygonFile) -> str | None:
        """Return None for footprints, which only a model of two classes can take."""
        legend = self._legend
        if legend.attribute in file.attributes:
            return legend.attribute
        with suppress(FileError):
            attribute = (survey := AttributeSurvey([file])).choose_attribute(legend)
            if attribute and survey.has_class_evidence(attribute):
                return attribute
            if len(legend.classes) == 2:
                return None
        raise FileError(
            file.path,
            f"has no single class attribute among {list(file.attributes)}. Add one called 'class', "
            f"with a name or code of the model's classes: {describe_classes(legend)}.",
        )

    def _report_unknown_codes(self, path: Path, codes: list[Any], has_classes: bool) -> None:
        text = format_codes(codes[:8]) + " and more" * (len(codes) > 8)
        if not has_classes:
            raise FileError(
                path,
                f"holds only {text}, and none of the model's classes. Give it their names or "
                f"codes: {describe_classes(self._legend)}.",
            )
        self.notes.append(f"{path}: the model has no class for {text}, so that is left out.")


def _build_table(class_indices: Sequence[int]) -> np.ndarray:
    """Map a file's class indices to the model's, and all other values to ``IGNORE``."""
    table = np.full(256, IGNORE, np.uint8)
    table[: len(class_indices)] = [IGNORE if i == UNKNOWN else i for i in class_indices]
    return table
