"""Inserting squared footprints into a strip's coverage, so that their neighbours follow them."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import shapely

from mmseg_diff.geo.outlines.edges import Edges, dissolve_edges, extract_edges, find_twins
from mmseg_diff.geo.outlines.options import TraceSettings
from mmseg_diff.geo.outlines.regions import merge_small_nodes

EROSION_PIXELS = 5
_MIN_FRAGMENT_PIXELS = 4
# Snap rounding makes noding robust. A power of two keeps pixel corners exact.
_GRID_SIZE = 2.0**-20
_NEIGHBOUR_SLICES = (
    (np.s_[1:, :], np.s_[:-1, :]),
    (np.s_[:-1, :], np.s_[1:, :]),
    (np.s_[:, 1:], np.s_[:, :-1]),
    (np.s_[:, :-1], np.s_[:, 1:]),
)


class Footprints(NamedTuple):
    """The squared polygons of the whole raster, and their raster values."""

    tree: shapely.STRtree
    values: np.ndarray


def erode_values(values: np.ndarray, eroded_values: Collection[int], nodata: int) -> np.ndarray:
    """Extend the other regions ``EROSION_PIXELS`` into those of ``eroded_values``.

    They then reach the walls of a squared footprint that is smaller than the pixels' outline.
    """
    values = values.copy()
    is_eroded, is_valid = np.isin(values, list(eroded_values)), values != nodata
    for _ in range(EROSION_PIXELS):
        is_source = is_valid & ~is_eroded
        for target, source in _NEIGHBOUR_SLICES:
            is_filled = is_eroded[target] & is_source[source]
            target_values, source_values = values[target], values[source]
            target_values[is_filled] = source_values[is_filled]
            is_eroded[target] ^= is_filled
    return values


def overlay_footprints(
    polygons: np.ndarray,
    values: np.ndarray,
    footprints: Footprints,
    settings: TraceSettings,
    rows: range,
    height: int,
) -> tuple[Edges, np.ndarray]:
    """Return the half-edges and region values of the strip ``rows`` with ``footprints`` on top.

    Footprints are clipped to the valid part of the coverage, and a later one covers an earlier one.
    Small fragments are merged, unless they may continue in another strip of the ``height`` rows.
    """
    nodata, seam_rows = settings.nodata, {rows.start, rows.stop} - {0, height}
    indices = np.sort(footprints.tree.query(shapely.box(*shapely.total_bounds(polygons))))
    geometries, footprint_values = footprints.tree.geometries[indices], footprints.values[indices]
    lines = shapely.multilinestrings(shapely.get_rings(np.append(polygons, geometries)))
    noded_lines = shapely.union_all(lines, grid_size=_GRID_SIZE)
    faces = shapely.get_parts(shapely.polygonize([noded_lines]))
    points = shapely.STRtree(shapely.point_on_surface(faces))
    face_values, is_inside = np.full(len(faces), nodata, np.int64), np.zeros(len(faces), bool)
    polygon_indices, face_indices = points.query(polygons, "intersects")
    face_values[face_indices], is_inside[face_indices] = values[polygon_indices], True
    top_footprints = np.full(len(faces), -1)
    footprint_indices, face_indices = points.query(geometries, "intersects")
    np.maximum.at(top_footprints, face_indices, footprint_indices)
    is_covered = (top_footprints >= 0) & (face_values != nodata)
    top_footprints = top_footprints[is_covered]
    face_values[is_covered] = footprint_values[top_footprints]
    faces, face_values = faces[is_inside], face_values[is_inside]

    edges, areas = extract_edges(faces), shapely.area(faces)
    regions, lengths = edges.regions, np.abs(edges.ends - edges.starts)
    is_on_seam = np.isin(edges.starts.imag, list(seam_rows))
    seam_regions = regions[is_on_seam]
    areas[seam_regions] = np.inf
    twins = find_twins(edges)
    is_valid = face_values[regions] != nodata
    is_pair_valid = is_valid[twins].all(0)
    valid_twins, min_area = twins[:, is_pair_valid], max(settings.min_pixels, _MIN_FRAGMENT_PIXELS)
    pairs, lengths = regions[valid_twins], lengths[valid_twins]
    face_values = merge_small_nodes(face_values, areas, pairs, lengths[0], min_area)
    edges, face_values, _ = dissolve_edges(edges, twins, face_values)
    return edges, face_values
