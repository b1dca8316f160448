"""The classes of the maps or of the reference, and the readers that decode them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rasterio.io import DatasetReader

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.declared_legend import read_declared_legend
from mmseg_diff.geo.labels.polygon_grid import LabelledArea
from mmseg_diff.geo.labels.polygons import PolygonLabels, is_vector_file
from mmseg_diff.geo.labels.rasters import RasterLabels
from mmseg_diff.geo.labels.reader import open_labels
from mmseg_diff.geo.legend import Legend, fold_name, is_fill_value
from mmseg_diff.geo.palette import Colour
from mmseg_diff.geo.raster.align import Alignment
from mmseg_diff.geo.raster.georeference import is_georeferenced
from mmseg_diff.geo.raster.io import open_raster, read_colour_table
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.label_counts import LabelCounts
from mmseg_diff.geo.survey.legend import format_codes, survey_legend
from mmseg_diff.geo.writers.class_encoding import CODES_TAG

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClassLayer:
    """One side of a comparison, with the legend that decodes all of its files.

    Attributes:
        path: The first file, for messages.
        is_declared: The files name their own values, as the maps of ``predict`` do.
        has_table: The legend is a class table's.
        has_colours: The classes have no names, and the palette is the files' own.
    """

    path: Path
    legend: Legend
    is_declared: bool = False
    has_table: bool = False
    has_colours: bool = False

    def open_reader(
        self, path: Path, grid: DatasetReader, is_shared: bool, area: Path | None
    ) -> RasterLabels | PolygonLabels:
        """Return a reader of ``path`` on ``grid``. A raster may cover only part of the grid."""
        if not is_vector_file(path):
            with open_raster(path, grid) as raster:
                if not is_shared:
                    Alignment(raster, grid)  # It raises if the two do not overlap.
                    is_shared = is_georeferenced(raster) and is_georeferenced(grid)
        # A table renames the values of a map that names its own, and its colours then mean nothing.
        if self.is_declared or (
            self.has_table and self.legend.values and read_declared_legend(path)
        ):
            labelled_area = LabelledArea(area, grid) if area else None
            return RasterLabels(
                path, grid, self.legend, False, is_shared, labelled_area, by_value=True
            )
        scene = Scene(
            path.stem, Path(grid.name), label=path, shared_label=is_shared, labelled_area=area
        )
        return open_labels(scene, grid, self.legend)


def survey_layer(
    paths: Sequence[Path],
    table: Path | None = None,
    default_table: Path | None = None,
    attribute: str | None = None,
) -> ClassLayer:
    """Take the classes from ``table``, the files' own names, ``default_table`` or the contents."""
    paths = list(dict.fromkeys(paths))
    if table is None and (legend := _read_common_legend(paths)):
        legend = _restore_class_order(legend, paths[0])
        has_colours = ", ".join(legend.classes) == format_codes(legend.palette)
        return ClassLayer(paths[0], legend, is_declared=True, has_colours=has_colours)
    table = table or default_table
    try:
        legend, notes = survey_legend(paths, table, attribute)
    except FileError:
        if table or (legend := _infer_single_class_legend(paths)) is None:
            raise
        notes = []
    for note in notes:
        if not note.startswith("Found "):  # That note advises on training.
            logger.info(note)
    has_colours = False
    if not table and not is_vector_file(paths[0]):
        with open_raster(paths[0]) as raster:
            has_colours = legend.values is None or read_colour_table(raster) is not None
    return ClassLayer(paths[0], legend, has_table=bool(table), has_colours=has_colours)


def adopt_background(reference: ClassLayer, map_layer: ClassLayer) -> ClassLayer:
    """Make the ground between classed polygons background, if the map has a class of that name."""
    legend = reference.legend
    map_names = [fold_name(name) for name in map_layer.legend.classes]
    is_named = legend.attribute and legend.values is None and not reference.has_table
    if not is_named or legend.background is not None or "background" not in map_names:
        return reference
    logger.info("The map has the class 'background', so ground outside the polygons is that class.")
    classes = [*legend.classes, "background"]
    legend = replace(legend, classes=classes, palette=(), background=len(classes) - 1)
    return replace(reference, legend=legend)


def _infer_single_class_legend(paths: Sequence[Path]) -> Legend | None:
    """Return a legend for rasters with one code. Its second class has no pixel."""
    counts = LabelCounts([path for path in paths if not is_vector_file(path)] or paths)
    values = [v for v in counts.values if not (is_fill_value(v) or v in counts.nodata)]
    if len(values) == 1 and isinstance(value := values[0], int) and not counts.colours:
        colour = counts.table_colours.get(value)
        palette = [colour, _invert_colour(colour)] if colour else []
        return Legend([f"class {value}", f"class {value + 1}"], palette, [value, value + 1])
    if len(counts.colours) == 1 and not values:
        palette = [colour := next(iter(counts.colours)), _invert_colour(colour)]
        return Legend([format_codes([colour]) for colour in palette], palette)
    return None


def _invert_colour(colour: Colour) -> Colour:
    return 255 - colour[0], 255 - colour[1], 255 - colour[2]


def _restore_class_order(legend: Legend, path: Path) -> Legend:
    """Put the classes of a map of class codes in the model's order, as in a map of indices."""
    with open_raster(path) as raster:
        codes = raster.tags().get(CODES_TAG, "").split(",")
    indices = {str(value): index for index, value in enumerate(legend.values or ())}
    if sorted(codes) != sorted(indices):
        return legend
    order = [indices[code] for code in codes]
    return replace(
        legend,
        classes=[legend.classes[index] for index in order],
        palette=[legend.palette[index] for index in order],
        values=list(map(int, codes)),
    )


def _read_common_legend(paths: Sequence[Path]) -> Legend | None:
    """Return the legend that the files declare. It is None if none declares one."""
    legend = read_declared_legend(paths[0])
    for path in paths[1:]:
        other_legend = read_declared_legend(path)
        if legend and other_legend:
            if (legend.classes, legend.values) != (other_legend.classes, other_legend.values):
                raise FileError(path, f"has other classes than {paths[0]}. Score them separately.")
        elif legend or other_legend:
            raise FileError(
                path if legend else paths[0],
                f"does not name its classes, and {paths[0] if legend else path} does. Score them "
                "separately, or pass a class table with --map-classes or --classes.",
            )
    return legend
