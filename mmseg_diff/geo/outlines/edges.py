"""A coverage as a table of half-edges, and conversion to and from polygons.

A point is the complex number ``column + row * 1j``. Each half-edge has its region on the side of
increasing angle, so that shells have a positive area and holes a negative one. Neighbours have
the same vertices, which GEOS's coverage functions require and GDAL's polygons do not provide.
"""

from dataclasses import dataclass

import numpy as np
import shapely
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order

from mmseg_diff.geo.outlines.regions import label_graph

_COLLINEAR_DISTANCE = 1e-5  # in pixels


@dataclass
class Edges:
    """Half-edges, as arrays of equal length.

    Attributes:
        is_optional: No third region touches the start vertex, so it is omitted if collinear.
    """

    starts: np.ndarray
    ends: np.ndarray
    regions: np.ndarray
    is_optional: np.ndarray

    def select_rows(self, index: np.ndarray) -> "Edges":
        return Edges(*(column[index] for column in vars(self).values()))


def build_edges(starts: np.ndarray, ends: np.ndarray, regions: np.ndarray) -> Edges:
    return Edges(starts, ends, regions, np.zeros(len(starts), bool))


def concatenate_edges(*parts: Edges) -> Edges:
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return Edges(*(np.concatenate(column) for column in columns))


def convert_to_coordinates(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points.real, points.imag])


def trace_edges(labels: np.ndarray, top: int) -> Edges:
    """Return the outlines of the regions of ``labels``, whose first row is the raster's ``top``."""
    padded = np.pad(labels, 1, constant_values=-1)
    differs_in_row = padded[:, 1:] != padded[:, :-1]
    differs_in_column = padded[1:] != padded[:-1]
    is_vertex = differs_in_row[1:] | differs_in_row[:-1]
    is_vertex &= differs_in_column[:, 1:] | differs_in_column[:, :-1]
    rows, columns = np.nonzero(is_vertex)
    points, parts = columns + 1j * (rows + top), []
    south_east = padded[rows + 1, columns + 1]
    north_east, south_west = padded[rows, columns + 1], padded[rows + 1, columns]
    for order, forward_regions, backward_regions in (
        (np.arange(len(points)), south_east, north_east),
        (columns.argsort(kind="stable"), south_west, south_east),
    ):
        # An edge that leaves a vertex eastwards or southwards ends at the next one in ``order``.
        has_edge = forward_regions != backward_regions
        positions = np.flatnonzero(has_edge[order])
        starts, ends = order[positions], order[positions + 1]
        parts.append(build_edges(points[starts], points[ends], forward_regions[starts]))
        parts.append(build_edges(points[ends], points[starts], backward_regions[starts]))
    edges = concatenate_edges(*parts)
    return edges.select_rows(edges.regions >= 0)


def extract_edges(polygons: np.ndarray) -> Edges:
    """Return the half-edges of ``polygons``, with each polygon's index as the region."""
    rings, ring_regions = shapely.get_rings(shapely.orient_polygons(polygons), return_index=True)
    coordinates, ring_indices = shapely.get_coordinates(rings, return_index=True)
    points, regions = coordinates.view(complex)[:, 0], ring_regions[ring_indices]
    starts = np.flatnonzero(ring_indices[1:] == ring_indices[:-1])
    return build_edges(points[starts], points[starts + 1], regions[starts])


def find_twins(edges: Edges) -> np.ndarray:
    """Return the (2, N) indices of the half-edges that are each other's reverse."""
    low, high = np.minimum(edges.starts, edges.ends), np.maximum(edges.starts, edges.ends)
    order = np.lexsort((high, low))
    first, second = order[:-1], order[1:]
    is_twin = low[first] == low[second]
    is_twin &= high[first] == high[second]
    pairs = np.stack([first, second])
    return pairs[:, is_twin]


def dissolve_edges(
    edges: Edges, twins: np.ndarray, values: np.ndarray
) -> tuple[Edges, np.ndarray, np.ndarray]:
    """Remove the ``twins`` between equal ``values``.

    Return the remaining edges, the new regions' values, and each old region's new index.
    """
    twin_regions = edges.regions[twins]
    first_values, second_values = values[twin_regions]
    is_equal = first_values == second_values
    new_regions = label_graph(len(values), *twin_regions[:, is_equal])
    is_kept = np.ones(len(edges.regions), bool)
    is_kept[twins] = ~is_equal
    edges = edges.select_rows(is_kept)
    edges.regions = new_regions[edges.regions]
    _, first_members = np.unique(new_regions, return_index=True)
    return edges, values[first_members], new_regions


def link_rings(edges: Edges) -> tuple[Edges, np.ndarray]:
    """Return ``edges`` in order along their rings, and each one's ring index."""
    successors, count = _find_successors(edges), len(edges.starts)
    rings = label_graph(count, np.arange(count), successors)
    _, heads = np.unique(rings, return_index=True)
    # Join all rings into one cycle, which a single graph traversal puts in order.
    is_tail = successors == heads[rings]
    tail_rings, next_heads = rings[is_tail], np.roll(heads, -1)
    successors[is_tail] = next_heads[tail_rings]
    cycle = csr_array((np.ones(count), successors, np.arange(count + 1)), (count, count))
    order = breadth_first_order(cycle, heads[0], return_predecessors=False)
    return edges.select_rows(order), rings[order]


def _find_successors(edges: Edges) -> np.ndarray:
    """Return the index of the half-edge that follows each one in its region's outline."""
    outgoing = np.lexsort((edges.starts, edges.regions))
    incoming = np.lexsort((edges.ends, edges.regions))
    successors = np.empty(len(outgoing), np.intp)
    successors[incoming] = outgoing
    points, regions = edges.starts[outgoing], edges.regions[outgoing]
    is_first = np.ones(len(outgoing), bool)
    is_first[1:] = points[1:] != points[:-1]
    is_first[1:] |= regions[1:] != regions[:-1]

    # Where a region touches itself, turn across the exterior, so that no ring touches itself.
    is_contact = ~(is_first & np.roll(is_first, -1))
    outgoing, incoming, is_first = outgoing[is_contact], incoming[is_contact], is_first[is_contact]
    firsts, vertices = np.flatnonzero(is_first), is_first.cumsum() - 1
    outgoing, outgoing_angles = _sort_by_angle(outgoing, edges.ends - edges.starts, vertices)
    incoming, incoming_angles = _sort_by_angle(incoming, edges.starts - edges.ends, vertices)
    degrees = np.bincount(vertices)
    degrees, firsts = degrees[vertices], firsts[vertices]
    shifts = outgoing_angles[firsts] < incoming_angles[firsts]
    offsets = np.arange(len(firsts)) - firsts + shifts
    positions = firsts + offsets % degrees
    successors[incoming] = outgoing[positions]
    return successors


def _sort_by_angle(
    indices: np.ndarray, directions: np.ndarray, vertices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``indices`` and the angles of their ``directions``, ascending at each vertex."""
    directions = directions[indices]
    angles = np.angle(directions)
    order = np.lexsort((angles, vertices))
    return indices[order], angles[order]


def build_rings(edges: Edges, rings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the LinearRings of linked ``edges``, and each one's region."""
    is_first = np.diff(rings, prepend=-1) != 0
    previous_points, is_last = np.roll(edges.starts, 1), np.roll(is_first, -1)
    previous_points[is_first] = edges.starts[is_last]
    before, after = edges.starts - previous_points, edges.ends - edges.starts
    turns = before.conj() * after  # The dot product and the cross product.
    is_collinear = np.abs(turns.imag) < _COLLINEAR_DISTANCE * np.abs(before + after)
    is_kept = ~(edges.is_optional & is_collinear & (turns.real > 0))
    points, indices = edges.starts[is_kept], is_first.cumsum() - 1
    geometries = shapely.linearrings(convert_to_coordinates(points), indices=indices[is_kept])
    return geometries, edges.regions[is_first]


def build_polygons(rings: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return one polygon for each distinct index in ``regions``, in ascending order."""
    order = np.lexsort((~shapely.is_ccw(rings), regions))
    _, indices = np.unique(regions, return_inverse=True)
    return shapely.polygons(rings[order], indices=indices[order])
