"""From an integer raster to a valid coverage of polygons, in bounded memory."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import rasterio
import shapely
from affine import Affine
from rasterio.features import rasterize
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mmseg_diff.geo.outlines.edges import (
    Edges,
    build_polygons,
    build_rings,
    extract_edges,
    link_rings,
    trace_edges,
)
from mmseg_diff.geo.outlines.options import TraceSettings
from mmseg_diff.geo.outlines.overlay import (
    EROSION_PIXELS,
    Footprints,
    erode_values,
    overlay_footprints,
)
from mmseg_diff.geo.outlines.regions import label_regions, sieve_strips, sum_by_region
from mmseg_diff.geo.outlines.seams import Outlines, StripJoiner
from mmseg_diff.geo.outlines.squaring import square_polygon
from mmseg_diff.geo.raster.georeference import Georeference
from mmseg_diff.geo.raster.io import open_raster, read_bands

_TOLERANCE = 2.8  # The square root of the largest triangle area that is removed, in pixels.
_MAX_STRIP_PIXELS = 4_000_000
_MAX_STRIP_TRANSITIONS = 200_000  # Limits the number of edges in a strip of a noisy raster.
_MIN_STRIP_ROWS = 8


def trace_outlines(
    raster: DatasetReader,
    settings: TraceSettings,
    scratch_directory: Path,
    confidence: DatasetReader | None = None,
) -> Iterator[Outlines]:
    """Yield batches of polygons in pixel coordinates, one for each 4-connected region of band 1.

    Args:
        confidence: A raster on the same grid, to average over each polygon. NaN is skipped.
    """
    with ExitStack() as stack:
        metric = _measure_pixel_shape(raster) if settings.squared_values else np.eye(2)
        if settings.min_pixels > 1:
            _write_sieved_raster(raster, settings, path := scratch_directory / "sieved.scratch")
            raster = stack.enter_context(open_raster(path.absolute()))
        footprints = (
            _build_footprints(raster, settings, metric) if settings.squared_values else None
        )
        yield from _trace_strips(raster, settings, footprints, confidence)


def _read_rows(raster: DatasetReader, top: int, bottom: int) -> np.ndarray:
    return read_bands(raster, 1, window=Window(0, top, raster.width, bottom - top))


def _iterate_strips(raster: DatasetReader) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the top row and the values of strips with a bounded number of pixels and of edges."""
    top = 0
    row_count = max_row_count = max(_MAX_STRIP_PIXELS // raster.width, _MIN_STRIP_ROWS)
    while top < raster.height:
        values = _read_rows(raster, top, min(top + row_count, raster.height))
        differs_in_row = values[:, 1:] != values[:, :-1]
        differs_in_column = values[1:] != values[:-1]
        transitions = differs_in_row.sum(1)
        transitions[1:] += differs_in_column.sum(1)
        stop = int(transitions.cumsum().searchsorted(_MAX_STRIP_TRANSITIONS))
        values = values[: max(stop, _MIN_STRIP_ROWS)]
        yield top, values
        top, row_count = top + len(values), min(2 * len(values), max_row_count)


def _write_sieved_raster(raster: DatasetReader, settings: TraceSettings, path: Path) -> None:
    strips, top = (values for _, values in _iterate_strips(raster)), 0
    profile = {"width": raster.width, "height": raster.height, "dtype": raster.dtypes[0]}
    layout = {"compress": "deflate", "zlevel": 1, "blockysize": 1, "bigtiff": "IF_SAFER"}
    with rasterio.open(path.absolute(), "w", "GTiff", count=1, **profile, **layout) as sieved:
        for values in sieve_strips(strips, raster.height, settings.nodata, settings.min_pixels):
            sieved.write(values, 1, window=Window(0, top, raster.width, len(values)))
            top += len(values)


def _measure_pixel_shape(raster: DatasetReader) -> np.ndarray:
    """Return the matrix of unit determinant from pixel offsets to offsets with true angles."""
    georeference = Georeference(raster)
    centre = np.array(raster.shape[::-1]) / 2
    points = georeference.convert_to_ground(centre + np.array([(0, 0), (1, 0), (0, 1)]))
    matrix, latitude = points[1:] - points[0], points[0, 1]
    if georeference.crs and georeference.crs.is_geographic and abs(latitude) < 90:
        matrix[:, 0] *= np.cos(np.radians(latitude))
    return matrix / np.sqrt(abs(np.linalg.det(matrix)))


def _build_footprints(
    raster: DatasetReader, settings: TraceSettings, metric: np.ndarray
) -> Footprints:
    """Square whole regions in a separate pass, so that all strips use the same footprints."""
    exact = TraceSettings(settings.nodata, simplify=False, selected_values=settings.squared_values)
    footprints, footprint_values, inverse = [], [], np.linalg.inv(metric)
    for polygons, values, _ in _trace_strips(raster, exact):
        polygons = shapely.transform(polygons, lambda points: points @ metric)
        parts, indices = shapely.get_parts(list(map(square_polygon, polygons)), return_index=True)
        footprints += list(shapely.transform(parts, lambda points: points @ inverse))
        footprint_values += list(values[indices])
    return Footprints(shapely.STRtree(footprints), np.array(footprint_values, np.int64))


def _trace_strips(
    raster: DatasetReader,
    settings: TraceSettings,
    footprints: Footprints | None = None,
    confidence: DatasetReader | None = None,
) -> Iterator[Outlines]:
    joiner = StripJoiner(raster.height, settings.nodata, settings.selected_values)
    for top, pixels in _iterate_strips(raster):
        bottom = top + len(pixels)
        if footprints:
            first, last = max(top - EROSION_PIXELS, 0), min(bottom + EROSION_PIXELS, raster.height)
            pixels = _read_rows(raster, first, last)
            pixels = erode_values(pixels, settings.squared_values, settings.nodata)
            pixels = pixels[top - first : bottom - first]
        elif not settings.simplify and settings.selected_values is not None:
            is_selected = np.isin(pixels, list(settings.selected_values))
            pixels[~is_selected] = settings.nodata
        labels, values = label_regions(pixels)
        edges = trace_edges(labels, top)
        if footprints:
            polygons = _build_coverage(edges, values, settings)
            rows = range(top, bottom)
            edges, values = overlay_footprints(
                polygons, values, footprints, settings, rows, raster.height
            )
        elif settings.simplify:
            edges = extract_edges(_build_coverage(edges, values, settings))
        totals = np.zeros((2, len(values)))
        if confidence:
            weights = _read_rows(confidence, top, bottom)
            if footprints:
                totals = _sum_by_polygon(_assemble_polygons(edges), weights, top)
            else:
                totals = _sum_by_label(labels, len(values), weights)
        del labels
        outlines = joiner.add_strip(edges, values, totals, top, bottom)
        if len(outlines.values):
            yield outlines


def _sum_by_label(labels: np.ndarray, count: int, weights: np.ndarray) -> np.ndarray:
    """Return the (2, count) sums and numbers of the finite ``weights``."""
    is_known = np.isfinite(weights)
    sums = sum_by_region(labels, count, np.where(is_known, weights, 0))
    return np.stack([sums, sum_by_region(labels, count, is_known)])


def _sum_by_polygon(polygons: np.ndarray, weights: np.ndarray, top: int) -> np.ndarray:
    """A polygon that contains no pixel centre takes the weight of a pixel that it overlaps."""
    count, transform = len(polygons), Affine.translation(0, top)
    shapes = zip(polygons, range(count), strict=True)
    labels = rasterize(shapes, weights.shape, transform=transform, dtype="int32")
    totals = _sum_by_label(labels, count, weights)
    indices = np.flatnonzero(totals[1] == 0)
    points = shapely.point_on_surface(polygons[indices])
    columns, rows = shapely.get_coordinates(points).astype(int).T
    samples = weights[rows - top, columns]
    return totals + _sum_by_label(indices[:, None], count, samples[:, None])


def _build_coverage(edges: Edges, values: np.ndarray, settings: TraceSettings) -> np.ndarray:
    """Return one polygon for each region. Those of nodata keep their exact outlines."""
    polygons, is_valid = _assemble_polygons(edges), values != settings.nodata
    if settings.simplify:
        polygons[is_valid] = _simplify_coverage(polygons[is_valid], settings.min_pixels)
    return polygons


def _assemble_polygons(edges: Edges) -> np.ndarray:
    return build_polygons(*build_rings(*link_rings(edges)))


def _simplify_coverage(polygons: np.ndarray, min_pixels: float) -> np.ndarray:
    """Simplify the shared edges. A polygon that would shrink below ``min_pixels`` stays exact."""
    simplified, is_exact = polygons.copy(), np.zeros(len(polygons), bool)
    min_areas = np.where(shapely.area(polygons) >= min_pixels, min_pixels, 0)
    while not is_exact.all():
        simplified[~is_exact] = shapely.coverage_simplify(
            polygons[~is_exact], _TOLERANCE, simplify_boundary=False
        )
        is_too_small = shapely.area(simplified) < min_areas
        if not is_too_small.any():
            break
        is_exact |= is_too_small
        simplified[is_exact] = polygons[is_exact]
    return simplified
