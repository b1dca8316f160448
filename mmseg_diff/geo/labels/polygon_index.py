"""A spatial index whose query cost depends on the queried area, however large the polygons are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmseg_diff.imports import import_extra

_MAX_SMALL_VERTEX_COUNT = 256
_FAN_OUT = 8


class PolygonIndex:
    """Finds the polygons that meet some boxes, and omits their detail outside those boxes."""

    def __init__(self, polygons: np.ndarray) -> None:
        self._shapely = shapely = import_extra("shapely", "vector")
        self._polygons, self._tree = polygons, shapely.STRtree(polygons)
        self._is_large = shapely.get_num_coordinates(polygons) > _MAX_SMALL_VERTEX_COUNT
        self._is_large &= shapely.get_dimensions(polygons) == 2
        self._large_polygons: dict[int, _LargePolygon] = {}

    def query(self, boxes: Sequence[Sequence[float]]) -> tuple[np.ndarray, np.ndarray]:
        """Return ascending indices, and polygons that equal the originals inside ``boxes``."""
        bounds = np.array(boxes, float)
        indices = np.unique(self._tree.query(self._shapely.box(*bounds.T))[1])
        polygons = self._polygons[indices]
        for position in np.flatnonzero(self._is_large[indices]):
            if (index := indices[position]) not in self._large_polygons:
                self._large_polygons[index] = _LargePolygon(polygons[position], self._shapely)
            polygons[position] = self._large_polygons[index].simplify_outside(bounds)
        return indices, polygons


class _LargePolygon:
    """A polygon with an index of its holes, and a tree for each ring with many vertices."""

    def __init__(self, polygon: Any, shapely: Any) -> None:
        self._shapely, self._rings = shapely, shapely.get_rings(polygon)
        self._hole_tree = shapely.STRtree(self._rings[1:])
        is_large = shapely.get_num_coordinates(self._rings) > _MAX_SMALL_VERTEX_COUNT
        self._ring_trees = {
            index: _RingTree(shapely.get_coordinates(self._rings[index]))
            for index in np.flatnonzero(is_large).tolist()
        }

    def simplify_outside(self, bounds: np.ndarray) -> Any:
        shapely = self._shapely
        hole_indices = np.unique(self._hole_tree.query(shapely.box(*bounds.T))[1]) + 1
        shell, *holes = (
            shapely.linearrings(self._ring_trees[index].simplify_outside(bounds))
            if index in self._ring_trees
            else self._rings[index]
            for index in [0, *hole_indices.tolist()]
        )
        return shapely.polygons(shell, holes or None)


class _RingTree:
    """The bounding boxes of a ring's runs of 8, 64, 512 and more edges.

    Replacing a run by its chord changes the interior only within the run's bounding box. Unlike
    clipping, this needs no valid geometry, and it adds no vertex that reprojection would displace.
    """

    def __init__(self, vertices: np.ndarray) -> None:
        self._vertices = vertices
        self._levels: list[tuple[np.ndarray, np.ndarray]] = []
        low, high = np.minimum(vertices[:-1], vertices[1:]), np.maximum(vertices[:-1], vertices[1:])
        while len(low) > 4 * _FAN_OUT:
            starts = np.arange(0, len(low), _FAN_OUT)
            low, high = np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)
            # Reprojection bends a long chord out of its box.
            margin = (high - low).max(1, keepdims=True) / 4
            self._levels.insert(0, (low - margin, high + margin))

    def simplify_outside(self, bounds: np.ndarray) -> np.ndarray:
        """Return the vertices that remain when each run outside ``bounds`` becomes a chord."""
        runs, run_length = np.arange(len(self._levels[0][0])), _FAN_OUT ** len(self._levels)
        vertex_indices = [runs * run_length]
        for low, high in self._levels:
            overlaps = (low[runs, None] <= bounds[:, 2:]) & (high[runs, None] >= bounds[:, :2])
            runs = (runs[overlaps.all(2).any(1), None] * _FAN_OUT + np.arange(_FAN_OUT)).ravel()
            run_length //= _FAN_OUT
            runs = runs[runs * run_length < len(self._vertices) - 1]
            vertex_indices.append(runs * run_length)
        return self._vertices[np.unique(np.concatenate(vertex_indices))]
