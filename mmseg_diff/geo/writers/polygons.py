"""Polygons from a complete map, so that window boundaries do not split them."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioIOError
from rasterio.io import DatasetReader

from mmseg_diff.errors import FileError
from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.outlines.options import OutlineOptions, TraceSettings
from mmseg_diff.geo.raster.georeference import Georeference
from mmseg_diff.geo.raster.io import format_size, open_raster
from mmseg_diff.geo.raster.measure import has_longitude_and_latitude, measure_pixel_area
from mmseg_diff.geo.writers.class_encoding import get_class_codes, read_class_encoding
from mmseg_diff.geo.writers.layers import FeatureBatch, write_layer
from mmseg_diff.imports import import_extra

if TYPE_CHECKING:
    from mmseg_diff.geo.outlines.seams import Outlines

logger = logging.getLogger(__name__)

type FieldBuilder = Callable[[np.ndarray], dict[str, np.ndarray]]


def write_polygons(
    map_path: Path,
    path: Path,
    legend: Legend,
    signature: str = "",
    options: OutlineOptions | None = None,
    confidence_path: Path | None = None,
) -> None:
    """Write one polygon for each connected region of a map of class indices or of class codes.

    The fields are ``value`` (the class index), ``class``, ``code`` (from ``legend.values``) and
    those that :func:`write_raster_polygons` adds.
    """
    options = options or OutlineOptions()
    selected_indices, squared_indices = options.get_class_indices(legend)
    with open_raster(map_path.absolute()) as raster:
        encoding = read_class_encoding(raster, legend)
        settings = TraceSettings(
            encoding.nodata,
            simplify=options.outlines == "simple",
            min_pixels=convert_area_to_pixels(raster, options.min_area),
            selected_values=[encoding.values[index] for index in selected_indices],
            squared_values=[encoding.values[index] for index in squared_indices],
        )
    codes = np.array(get_class_codes(legend))
    codes = codes.astype(np.int32) if np.abs(codes).max() < 2**31 else codes

    def build_fields(values: np.ndarray) -> dict[str, np.ndarray]:
        indices = encoding.decode_values(values)
        names = np.array(legend.classes, object)[indices]
        return {"value": indices, "class": names, "code": codes[indices]}

    write_raster_polygons(map_path, path, settings, build_fields, signature, confidence_path)


def convert_area_to_pixels(raster: DatasetReader, area: float) -> float:
    """Convert square metres. If ``raster`` has no ground scale, ``area`` is already in pixels."""
    pixel_area = measure_pixel_area(raster)
    if area and not pixel_area:
        logger.warning("%s has no ground scale, so --min-area is %g pixels.", raster.name, area)
    return round(area / (pixel_area or 1), 6)


def write_raster_polygons(
    raster_path: Path,
    path: Path,
    settings: TraceSettings,
    build_fields: FieldBuilder,
    signature: str = "",
    confidence_path: Path | None = None,
) -> None:
    """Trace any integer raster, and write its polygons in the format of ``path``.

    Args:
        build_fields: Returns the fields for an array of raster values, which may be empty.
            ``area_m2`` follows them, and then ``confidence`` if there is a ``confidence_path``.
        confidence_path: A single-band raster on the same grid, to average over each polygon.
    """
    import_extra("shapely", "vector")
    from mmseg_diff.geo.outlines.tracing import trace_outlines

    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        raster, confidence = stack.enter_context(open_raster(raster_path.absolute())), None
        if confidence_path:
            confidence = stack.enter_context(open_raster(confidence_path.absolute()))
            if confidence.shape != raster.shape or confidence.count != 1:
                raise FileError(
                    confidence_path, f"must have one band of {format_size(raster)}, as the map has."
                )
        directory = stack.enter_context(tempfile.TemporaryDirectory("", ".partial-", path.parent))
        outlines = trace_outlines(raster, settings, Path(directory), confidence)
        batches = _build_batches(raster, outlines, build_fields, confidence is not None)
        crs = Georeference(raster).crs
        try:
            write_layer(path, batches, crs, has_longitude_and_latitude(raster), signature)
        except (RasterioIOError, CPLE_BaseError) as error:
            raise FileError(
                path, f"could not be written ({error}). Check that its disk has free space."
            ) from error


def _build_batches(
    raster: DatasetReader,
    outlines: Iterable["Outlines"],
    build_fields: FieldBuilder,
    has_confidence: bool,
) -> Iterator[FeatureBatch]:
    """Convert pixel coordinates to ground coordinates. The first batch only defines the fields."""
    shapely = import_extra("shapely", "vector")
    georeference, pixel_area = Georeference(raster), measure_pixel_area(raster) or np.nan

    def convert_to_ground(pixels: np.ndarray) -> np.ndarray:
        if georeference.transform is None:
            return georeference.convert_to_ground(pixels)
        # Unlike a matrix product, this rounds a shared vertex identically in every polygon.
        a, b, c, d, e, f = georeference.transform[:6]
        return pixels[:, :1] * (a, d) + pixels[:, 1:] * (b, e) + (c, f)

    def build_batch(polygons: np.ndarray, values: np.ndarray, means: np.ndarray) -> FeatureBatch:
        fields = {**build_fields(values), "area_m2": shapely.area(polygons) * pixel_area}
        if has_confidence:
            fields["confidence"] = means.round(4)
        if len(polygons):
            polygons = shapely.orient_polygons(shapely.transform(polygons, convert_to_ground))
        return shapely.to_wkb(polygons), fields

    yield build_batch(np.empty(0, object), np.empty(0, np.int64), np.empty(0))
    for batch in outlines:
        yield build_batch(*batch)
