"""Joining the coverages of consecutive strips, so that no polygon is cut between them."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from mmseg_diff.geo.outlines.edges import (
    Edges,
    build_edges,
    build_polygons,
    build_rings,
    concatenate_edges,
    dissolve_edges,
    find_twins,
    link_rings,
)


class Outlines(NamedTuple):
    """Polygons, with each one's raster value and mean confidence, which is NaN if unknown."""

    polygons: np.ndarray
    values: np.ndarray
    confidences: np.ndarray


class StripJoiner:
    """Holds the open regions, which touch the bottom row of the latest strip.

    A hole that can no longer change is kept as a finished ring, so the time for a strip does not
    grow with the number of holes in a region that spans the map.

    Args:
        selected_values: The values whose polygons are returned. None selects all but ``nodata``.
    """

    def __init__(self, height: int, nodata: int, selected_values: Collection[int] | None) -> None:
        self._height, self._nodata, self._selected_values = height, nodata, selected_values
        self._edges = build_edges(np.empty(0, complex), np.empty(0, complex), np.empty(0, np.int32))
        self._values, self._totals = np.empty(0, np.int64), np.empty((2, 0))
        self._holes, self._hole_regions = np.empty(0, object), np.empty(0, np.int32)

    def add_strip(
        self, edges: Edges, values: np.ndarray, totals: np.ndarray, top: int, bottom: int
    ) -> Outlines:
        """Return the polygons that the strip from row ``top`` to row ``bottom`` completes.

        Args:
            edges: The half-edges of all of the strip's regions, including nodata.
            totals: The (2, regions) sums of the confidences and counts of their pixels.
        """
        edges.regions += len(self._values)
        values, totals = np.append(self._values, values), np.hstack([self._totals, totals])
        edges = concatenate_edges(self._edges, edges)
        edges, values, new_regions = _dissolve_seam(edges, values, top)
        totals = np.stack([np.bincount(new_regions, row) for row in totals])
        seam_row = bottom if bottom < self._height else np.inf
        _mark_optional_vertices(edges, top, seam_row)

        is_on_seam = edges.starts.imag == seam_row
        seam_regions, is_open = edges.regions[is_on_seam], np.zeros(len(values), bool)
        is_open[seam_regions] = True
        is_selected = self._select_values(values)
        is_edge_selected = is_selected[edges.regions]
        # The other regions need only the edges that determine the junctions on the next seam.
        open_edges = [edges.select_rows(is_on_seam & ~is_edge_selected)]
        rings, regions = self._holes, new_regions[self._hole_regions]
        if is_edge_selected.any():
            edges, ring_indices = link_rings(edges.select_rows(is_edge_selected))
            is_on_seam = edges.starts.imag == seam_row
            open_rings = ring_indices[is_on_seam]
            is_ring_open = np.isin(ring_indices, open_rings)
            open_edges.append(edges.select_rows(is_ring_open))
            if not is_ring_open.all():
                closed_edges = edges.select_rows(~is_ring_open)
                new_rings, owners = build_rings(closed_edges, ring_indices[~is_ring_open])
                rings, regions = np.append(rings, new_rings), np.append(regions, owners)

        open_indices, is_pending = is_open.cumsum(dtype=np.int32) - 1, is_open[regions]
        self._edges = concatenate_edges(*open_edges)
        self._edges.regions = open_indices[self._edges.regions]
        self._holes, self._hole_regions = rings[is_pending], open_indices[regions][is_pending]
        self._values, self._totals = values[is_open], totals[:, is_open]

        is_complete = is_selected & ~is_open
        polygons = build_polygons(rings[~is_pending], regions[~is_pending])
        sums, counts = totals[:, is_complete]
        with np.errstate(invalid="ignore"):
            return Outlines(polygons, values[is_complete], sums / counts)

    def _select_values(self, values: np.ndarray) -> np.ndarray:
        if self._selected_values is None:
            return values != self._nodata
        return np.isin(values, list(self._selected_values))


def _dissolve_seam(
    edges: Edges, values: np.ndarray, row: int
) -> tuple[Edges, np.ndarray, np.ndarray]:
    """Split the edges along ``row`` at the vertices of both sides, and join equal regions."""
    is_on_seam = (edges.starts.imag == row) & (edges.ends.imag == row)
    seam = edges.select_rows(is_on_seam)
    points = np.union1d(seam.starts, seam.ends)
    starts, ends = points.searchsorted(seam.starts), points.searchsorted(seam.ends)
    counts = np.abs(ends - starts)
    offsets = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    steps = np.repeat(np.sign(ends - starts), counts)
    starts = np.repeat(starts, counts) + steps * offsets
    seam = build_edges(points[starts], points[starts + steps], np.repeat(seam.regions, counts))
    edges = concatenate_edges(seam, edges.select_rows(~is_on_seam))
    return dissolve_edges(edges, find_twins(seam), values)


def _mark_optional_vertices(edges: Edges, top: float, bottom: float) -> None:
    """Set ``is_optional`` from row ``top`` to above ``bottom``, where all edges are known."""
    is_inside = (edges.starts.imag >= top) & (edges.starts.imag < bottom)
    points = edges.starts[is_inside]
    _, inverse, degrees = np.unique(points, return_inverse=True, return_counts=True)
    edges.is_optional[is_inside] = degrees[inverse] <= 2
