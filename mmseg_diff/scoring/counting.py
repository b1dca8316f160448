"""Cross-tabulation of a map and its reference, each in its own classes, block by block."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.evaluation.scores import compute_confusion_matrix
from mmseg_diff.geo.labels.polygons import PolygonLabels, is_vector_file
from mmseg_diff.geo.labels.rasters import RasterLabels
from mmseg_diff.geo.legend import IGNORE, UNKNOWN
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.measure import measure_pixel_area
from mmseg_diff.geo.raster.windows import iterate_blocks
from mmseg_diff.geo.survey.legend import MAX_UNKNOWN_FRACTION, format_codes
from mmseg_diff.geo.writers.pictures import get_subsampling_stride
from mmseg_diff.scoring.layers import ClassLayer
from mmseg_diff.scoring.pairs import ScenePair
from mmseg_diff.scoring.points import SamplePoints

_THUMBNAIL_SIDE = 1024


class SceneCounts(NamedTuple):
    """The result for one scene.

    Attributes:
        counts: Pixels or points, by reference class (rows) and map class. The last row counts
            those without a label, and the last column those that the map has no class for.
        areas: For sample points, the area of each map class, in hectares if ``has_scale`` is set
            and otherwise in pixels.
    """

    counts: np.ndarray
    areas: np.ndarray | None = None
    has_scale: bool = False


class Thumbnails(NamedTuple):
    """The class indices of every n-th pixel.

    Attributes:
        points: In place of ``reference``, the (N, 4) column and row in the thumbnail, reference
            class and map class of each sample point.
    """

    map: np.ndarray
    reference: np.ndarray | None = None
    points: np.ndarray | None = None


class _BlockReader:
    """Reads each block of a layer once, and keeps a thumbnail and the count of unknown codes."""

    def __init__(self, labels: RasterLabels | PolygonLabels, grid: DatasetReader) -> None:
        self._labels, self._unknown_count, self._valid_count = labels, 0, 0
        self.stride = get_subsampling_stride(grid.shape, _THUMBNAIL_SIDE)
        self.thumbnail = np.empty([-(-side // self.stride) for side in grid.shape], np.uint8)

    def read(self, window: Window) -> np.ndarray:
        classes, stride = self._labels.read(window), self.stride
        self._unknown_count += int(np.count_nonzero(classes == UNKNOWN))
        self._valid_count += int(np.count_nonzero(classes != IGNORE))
        sample = classes[-window.row_off % stride :: stride, -window.col_off % stride :: stride]
        top, left = -(-window.row_off // stride), -(-window.col_off // stride)
        self.thumbnail[top : top + sample.shape[0], left : left + sample.shape[1]] = sample
        return classes

    def list_notes(self, path: Path) -> list[str]:
        """Raise if more than ``MAX_UNKNOWN_FRACTION`` of the pixels have an unknown code."""
        notes = self._labels.list_notes()
        if not self._unknown_count:
            return notes
        codes = [code for code, _ in self._labels.count_unknown_codes().most_common(8)]
        fraction = self._unknown_count / self._valid_count
        reason = f"has {format_codes(codes)} in {fraction:.1%} of its pixels, which is no class."
        if fraction > MAX_UNKNOWN_FRACTION:
            raise FileError(
                path, f"{reason} List every code in a table for --classes or --map-classes."
            )
        return [*notes, f"{path} {reason} Those pixels are not scored."]


def _cross_tabulate(
    reference: np.ndarray, mapped: np.ndarray, row_count: int, column_count: int
) -> np.ndarray:
    """Return ``SceneCounts.counts``, given the numbers of reference and map classes."""
    reference, mapped = np.minimum(reference, row_count), np.minimum(mapped, column_count)
    counts = compute_confusion_matrix(reference, mapped, max(row_count, column_count) + 1)
    return counts[: row_count + 1, : column_count + 1].copy()


def count_pixels(
    pair: ScenePair, map_layer: ClassLayer, reference_layer: ClassLayer, area: Path | None
) -> tuple[SceneCounts, Thumbnails, list[str]]:
    """Compare on the map's grid, or on the reference's if the map is polygons. Return notes too."""
    grid_path = pair.reference if is_vector_file(pair.map) else pair.map
    if is_vector_file(grid_path):
        raise FileError(
            pair.map,
            f"and {pair.reference} are both vector files, so there is no grid to compare them on. "
            "Convert the map to a raster with gdal_rasterize.",
        )
    class_counts = len(reference_layer.legend.classes), len(map_layer.legend.classes)
    counts = np.zeros(np.add(class_counts, 1), np.int64)
    with open_raster(grid_path) as grid:
        mapped = _BlockReader(map_layer.open_reader(pair.map, grid, False, None), grid)
        labels = reference_layer.open_reader(pair.reference, grid, pair.is_shared, area)
        reference = _BlockReader(labels, grid)
        for window in iterate_blocks(grid.shape):
            counts += _cross_tabulate(reference.read(window), mapped.read(window), *class_counts)
        notes = mapped.list_notes(pair.map) + reference.list_notes(pair.reference)
    return SceneCounts(counts), Thumbnails(mapped.thumbnail, reference.thumbnail), notes


def count_points(
    pair: ScenePair, map_layer: ClassLayer, points: SamplePoints, area: Path | None
) -> tuple[SceneCounts, Thumbnails, list[str]]:
    """Look up the map's class at each point, and measure each class's area. Return notes too."""
    if is_vector_file(pair.map):
        raise FileError(
            pair.map,
            "must be a raster to be scored against points. Convert it with gdal_rasterize.",
        )
    class_count = len(map_layer.legend.classes)
    areas = np.zeros(class_count)
    with open_raster(pair.map) as grid:
        reader = _BlockReader(map_layer.open_reader(pair.map, grid, False, area), grid)
        indices, pixels = points.locate(grid)
        columns, rows = pixels.astype(int).T
        mapped = np.full(len(indices), IGNORE, np.uint8)
        has_scale = measure_pixel_area(grid) is not None
        for window in iterate_blocks(grid.shape):
            classes = reader.read(window)
            (top, bottom), (left, right) = window.toranges()
            is_inside = (rows >= top) & (rows < bottom) & (columns >= left) & (columns < right)
            mapped[is_inside] = classes[rows[is_inside] - top, columns[is_inside] - left]
            row_counts = np.stack([np.bincount(row, minlength=256) for row in classes])
            row_areas = _measure_row_hectares(grid, window) if has_scale else np.ones(len(classes))
            areas += row_areas @ row_counts[:, :class_count]
        notes = reader.list_notes(pair.map)
    reference = points.classes[indices]
    counts = _cross_tabulate(reference, mapped, len(points.layer.legend.classes), class_count)
    markers = np.column_stack([pixels / reader.stride, reference, mapped])
    return SceneCounts(counts, areas, has_scale), Thumbnails(reader.thumbnail, None, markers), notes


def _measure_row_hectares(grid: DatasetReader, window: Window) -> np.ndarray:
    """Return the area of one pixel in each row, which varies with latitude in some CRSs."""
    rows = np.linspace(0, window.height - 1, 5)
    row_windows = (Window(window.col_off, window.row_off + row, window.width, 1) for row in rows)
    square_metres = [measure_pixel_area(grid, row_window) or 0 for row_window in row_windows]
    return np.interp(np.arange(window.height), rows, square_metres) / 10_000
