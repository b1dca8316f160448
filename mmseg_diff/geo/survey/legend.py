"""Inference of the legend from the label files and an optional class table."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.class_table import read_table_legend
from mmseg_diff.geo.labels.polygons import is_vector_file
from mmseg_diff.geo.legend import Legend, format_codes
from mmseg_diff.geo.survey.polygon_legend import survey_polygons
from mmseg_diff.geo.survey.raster_legend import MAX_UNKNOWN_FRACTION, survey_rasters

__all__ = ["MAX_UNKNOWN_FRACTION", "format_codes", "survey_legend"]


def survey_legend(
    labels: Sequence[Path], table: Path | None = None, attribute: str | None = None
) -> tuple[Legend, list[str]]:
    """Return the legend of ``labels``, and a note on each inferred setting.

    Args:
        attribute: The polygon attribute that holds the class, or ``none`` for footprints.
    """
    table_legend = read_table_legend(table) if table else None
    labels = list(dict.fromkeys(labels))
    vector_paths = [path for path in labels if is_vector_file(path)]
    raster_paths = [path for path in labels if not is_vector_file(path)]
    if not vector_paths:
        return survey_rasters(raster_paths, table_legend, table)
    legend, notes = survey_polygons(vector_paths, table_legend, attribute)
    if raster_paths:
        with suppress(FileError):  # The audit reports raster codes that the legend lacks.
            raster_legend, raster_notes = survey_rasters(raster_paths, table_legend, table)
            legend, notes = _merge_legends(legend, raster_legend), notes + raster_notes[1:]
    return legend, notes


def _merge_legends(polygon_legend: Legend, raster_legend: Legend) -> Legend:
    """Return a legend for a data set in which some labels are polygons and others rasters."""
    attribute, values = polygon_legend.attribute, polygon_legend.values
    if raster_legend.classes == polygon_legend.classes or (
        len(raster_legend.classes) == len(polygon_legend.classes) == 2
        and polygon_legend.background == 0
    ):
        aliases = {value: index for index, value in enumerate(values or ())}
        return replace(
            raster_legend,
            classes=polygon_legend.classes,
            attribute=attribute,
            background=polygon_legend.background,
            aliases=[
                *(raster_legend.aliases or ()),
                *(item for item in aliases.items() if item[0] not in raster_legend.value_index),
            ],
        )
    if values and raster_legend.values and raster_legend.threshold is None:
        values = sorted({*values, *raster_legend.values})
        ignore = [code for code in raster_legend.ignore if code not in values]
        return Legend([f"class {value}" for value in values], (), values, ignore, attribute)
    return polygon_legend
