"""Connected regions of equal value, and merging the small ones into their neighbours."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def label_graph(node_count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return each node's component index, given links from ``first[i]`` to ``second[i]``."""
    graph = coo_array((np.ones(len(first), bool), (first, second)), (node_count, node_count))
    return connected_components(graph, directed=False)[1]


def label_regions(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's 4-connected region index, and each region's value.

    The graph's nodes are horizontal runs, so the time does not depend on the number of values.
    """
    is_run_start = np.ones(values.shape, bool)
    is_run_start[:, 1:] = values[:, 1:] != values[:, :-1]
    runs = is_run_start.cumsum(dtype=np.int32).reshape(values.shape)
    runs -= 1
    is_link = (values[1:] == values[:-1]) & (is_run_start[1:] | is_run_start[:-1])
    run_regions = label_graph(runs[-1, -1] + 1, runs[1:][is_link], runs[:-1][is_link])
    region_values = np.empty(run_regions.max() + 1, values.dtype)
    region_values[run_regions] = values[is_run_start]
    return run_regions[runs], region_values


def sum_by_region(labels: np.ndarray, count: int, weights: np.ndarray | None = None) -> np.ndarray:
    """``np.bincount`` by groups of rows, since it converts its arguments to 64 bits."""
    totals, step = np.zeros(count), max(1, (1 << 20) // labels.shape[1])
    for top in range(0, len(labels), step):
        row_weights = None if weights is None else weights[top : top + step].ravel()
        totals += np.bincount(labels[top : top + step].ravel(), row_weights, count)
    return totals


def merge_small_nodes(
    values: np.ndarray, areas: np.ndarray, pairs: np.ndarray, lengths: np.ndarray, min_area: float
) -> np.ndarray:
    """Return new ``values``, in which no region under ``min_area`` has a neighbour.

    In each round, a small region takes the value of the larger neighbour with which it shares the
    longest boundary. Since that neighbour is larger, the choices have no cycles.

    Args:
        pairs: The (2, N) indices of adjacent nodes, with N boundary ``lengths``. Pairs may repeat.
    """
    first, second = pairs
    first, second = np.concatenate([first, second]), np.concatenate([second, first])
    lengths = np.tile(lengths, 2)
    while True:
        is_equal = values[first] == values[second]
        regions = label_graph(len(values), first[is_equal], second[is_equal])
        region_areas = np.bincount(regions, areas)
        ranks = region_areas.argsort(kind="stable").argsort()
        sources, targets = regions[first], regions[second]
        is_candidate = (region_areas[sources] < min_area) & (ranks[targets] > ranks[sources])
        if not is_candidate.any():
            return values
        boundaries = coo_array(
            (lengths[is_candidate], (sources[is_candidate], targets[is_candidate])),
            (len(ranks), len(ranks)),
        )
        boundaries.sum_duplicates()
        order = np.lexsort((-boundaries.data, boundaries.row))
        small_regions, longest = np.unique(boundaries.row[order], return_index=True)
        parents = np.arange(len(ranks))
        parents[small_regions] = boundaries.col[order][longest]
        while (parents[parents] != parents).any():
            parents = parents[parents]
        region_values = np.empty(len(ranks), values.dtype)
        region_values[regions] = values
        values = region_values[parents][regions]


def sieve_strips(
    strips: Iterable[np.ndarray], height: int, nodata: int, min_pixels: float
) -> Iterator[np.ndarray]:
    """Yield the ``height`` rows of ``strips``, with the regions under ``min_pixels`` merged.

    Rows are buffered while they hold a small region that may continue in the next strip.
    ``rasterio.features.sieve`` needs the whole raster in memory, and leaves some small regions.
    """
    buffer: list[np.ndarray] = []
    context_row_count = 0  # The buffer starts with the last yielded row, whose regions are final.
    for strip in strips:
        values = np.vstack([*buffer, strip])
        height -= len(strip)
        labels, region_values = label_regions(values)
        areas = sum_by_region(labels, len(region_values))
        areas[labels[:context_row_count]] = np.inf
        open_regions = labels[-1] if height else labels[-1, :0]
        assumed_areas = areas.copy()
        assumed_areas[open_regions] = np.inf
        pairs = _list_adjacent_pixels(labels)
        is_mergeable = (region_values[pairs] != nodata).all(0) & (areas[pairs] < min_pixels).any(0)
        pairs = pairs[:, is_mergeable]
        region_values = merge_small_nodes(
            region_values, assumed_areas, pairs, np.ones(pairs.shape[1]), min_pixels
        )
        values = region_values[labels]
        first_values, second_values = region_values[pairs]
        merged = label_graph(len(areas), *pairs[:, first_values == second_values])
        is_small = (np.bincount(merged, areas)[merged] < min_pixels) & (region_values != nodata)
        is_pending = is_small & np.isin(merged, merged[open_regions])
        stop = int(np.append(is_pending[labels].any(1), True).argmax())
        if stop > context_row_count:
            yield values[context_row_count:stop]
            values, context_row_count = values[stop - 1 :], 1
        buffer = [values]


def _list_adjacent_pixels(labels: np.ndarray) -> np.ndarray:
    """Return the (2, N) labels on the two sides of each pixel edge between regions."""
    pairs = []
    for first, second in ((labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1])):
        is_boundary = first != second
        pairs.append([first[is_boundary], second[is_boundary]])
    return np.hstack(pairs)
