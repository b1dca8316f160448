"""Which image tiles are adjacent on one pixel grid, in time linear in their number."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from rasterio.windows import Window, union
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mmseg_diff.errors import FileError
from mmseg_diff.geo.raster.georeference import format_crs
from mmseg_diff.geo.raster.grid import RasterGrid
from mmseg_diff.geo.raster.windows import get_relative_window
from mmseg_diff.limits import MAX_RASTER_SIDE

_TOLERANCE = 0.1  # In pixels. World files round their coordinates.
_MAX_AREA_RATIO = 16  # Of a mosaic of disconnected tiles, to the tiles themselves.
_REMEDY = "Give the outputs a directory, so that each image has its own map"


def _has_transform(grid: RasterGrid) -> bool:
    return not (grid.transform.is_identity or grid.transform.is_degenerate)


def _locate_corners(grid: RasterGrid, reference: RasterGrid) -> np.ndarray:
    """Return the (column, row) offset of three corners, which is constant on a common grid."""
    transform = ~reference.transform * grid.transform
    corners = [(0, 0), (grid.width, 0), (0, grid.height)]
    return np.array([transform * corner for corner in corners]) - corners


def _locate_tile(grid: RasterGrid, reference: RasterGrid) -> Window | None:
    """Return the window of ``grid`` in ``reference``, or None if their pixels do not coincide."""
    offsets = _locate_corners(grid, reference)
    left, top = (round(offset) for offset in offsets[0].tolist())
    is_aligned = np.abs(offsets - (left, top)).max() <= _TOLERANCE
    return Window(left, top, grid.width, grid.height) if is_aligned else None


def _find_contacts(windows: Sequence[Window]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, n) index pairs of windows that touch or overlap, and which pairs overlap."""
    starts, stops = np.array([window.toranges() for window in windows]).transpose(2, 0, 1)
    cell_side = max(int(np.median(stops - starts)), int((stops - starts).max()) // 64)
    cells = defaultdict(list)
    for index, ranges in enumerate(np.dstack([starts // cell_side, stops // cell_side + 1])):
        for cell in product(range(*ranges[0]), range(*ranges[1])):
            cells[cell].append(index)
    pairs, overlaps = [], []
    for indices in map(np.array, cells.values()):
        candidates = indices[np.array(np.triu_indices(len(indices), 1))]
        shared_length = (stops[candidates].min(0) - starts[candidates].max(0)).min(1)
        pairs.append(candidates[:, shared_length >= 0])
        overlaps.append(shared_length[shared_length >= 0] > 0)
    return np.hstack(pairs), np.hstack(overlaps)


def _label_components(pairs: np.ndarray, count: int) -> np.ndarray:
    graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (count, count))
    return connected_components(graph, directed=False)[1]


def _group_by_grid(grids: Sequence[RasterGrid]) -> Iterator[dict[Window, list[int]]]:
    """For each pixel grid, yield the indices of the tiles that occupy each window."""
    references: dict[object, RasterGrid] = {}
    groups: dict[object, tuple[RasterGrid, dict[Window, list[int]]]] = {}
    for index, grid in enumerate(grids):
        if not _has_transform(grid):
            continue
        a, b, _, d, e, _ = grid.transform[:6]
        key = grid.crs and grid.crs.wkt, *(f"{value + 0:.5g}" for value in (a, b, d, e))
        offset = _locate_corners(grid, references.setdefault(key, grid))[0]
        # The constant keeps round fractions of a pixel away from the boundaries of the bins.
        phase = tuple(np.floor(offset / _TOLERANCE + 0.47).astype(int) % round(1 / _TOLERANCE))
        reference, indices = groups.setdefault((key, phase), (grid, defaultdict(list)))
        if (window := _locate_tile(grid, reference)) is not None:
            indices[window].append(index)
    return (indices for _, indices in groups.values())


def find_adjacent_tiles(grids: Sequence[RasterGrid]) -> Iterator[dict[int, Window]]:
    """Yield each connected set of two or more tiles, as their windows by index in ``grids``.

    A tile that overlaps another is in no set, because its map must show its own pixels.
    """
    for indices in _group_by_grid(grids):
        if len(windows := list(indices)) < 2:
            continue
        pairs, is_overlap = _find_contacts(windows)
        is_excluded = np.array([len(indices[window]) > 1 for window in windows])
        is_excluded[pairs[:, is_overlap]] = True
        labels = _label_components(pairs[:, ~is_excluded[pairs].any(0)], len(windows))
        components: dict[int, dict[int, Window]] = defaultdict(dict)
        for label, window in zip(labels, windows, strict=True):
            components[label][indices[window][0]] = window
        yield from (component for component in components.values() if len(component) > 1)


def locate_joined_tiles(grids: Sequence[RasterGrid]) -> list[Window]:
    """Return each tile's window on the first one's grid. Raise unless they can form one map."""
    first, names_by_window = grids[0], dict[Window, str]()
    for grid in grids:
        if not _has_transform(grid):
            reason = f"has no geotransform, so it cannot be joined with other tiles. {_REMEDY}."
            raise FileError(grid.name, reason)
        if (window := _locate_tile(grid, first) if grid.crs == first.crs else None) is None:
            raise FileError(
                grid.name,
                f"({_describe_grid(grid)}) is not on the pixel grid of {first.name} "
                f"({_describe_grid(first)}), so they cannot be joined. {_REMEDY}, or resample "
                "the tiles to one grid with gdalwarp -t_srs -tr -tap.",
            )
        if (name := names_by_window.setdefault(window, grid.name)) != grid.name:
            reason = f"has the same extent as {name}, so they cannot be joined. {_REMEDY}."
            raise FileError(grid.name, reason)
    windows = list(names_by_window)
    bounds, tile_area = union(windows), sum(window.width * window.height for window in windows)
    labels = _label_components(_find_contacts(windows)[0], len(windows))
    if labels.any() and bounds.width * bounds.height > _MAX_AREA_RATIO * tile_area:
        distant = max(windows, key=lambda window: abs(window.col_off) + abs(window.row_off))
        reason = f"lies far from {first.name}, so a joined map would be mostly empty. {_REMEDY}."
        raise FileError(names_by_window[distant], reason)
    if max(bounds.width, bounds.height) > MAX_RASTER_SIDE:
        reason = f"and the other tiles span over {MAX_RASTER_SIDE:,} px. {_REMEDY}."
        raise FileError(first.name, reason)
    return windows


def build_joined_grid(
    name: str, first: RasterGrid, windows: Sequence[Window]
) -> tuple[RasterGrid, list[Window]]:
    """Return the grid that covers ``windows``, and their positions on it.

    Args:
        first: The grid of the tile at ``windows[0]``.
    """
    bounds = Window(*(round(value) for value in union(windows).flatten()))
    grid = replace(first, name=name, rpcs=None).crop(get_relative_window(bounds, windows[0]))
    return grid, [get_relative_window(window, bounds) for window in windows]


def _describe_grid(grid: RasterGrid) -> str:
    a, _, x, _, e, y = grid.transform[:6]
    return f"{format_crs(grid.crs)}, pixel size {a:.8g} x {-e:.8g}, origin {x:.10g} {y:.10g}"
