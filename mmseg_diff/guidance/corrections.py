"""Spreading a user's marks to the object around them.

A mark raises the logit of its class by ``height * exp(-distance)``. The distance is mostly the
shortest path through the image's gradient, so it grows at the object's edge. The height exceeds
the model's objection at the mark. The weights were tuned on FLAIR and Dubai together, and depend
on neither the model nor its classes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, product
from typing import NamedTuple

import numpy as np
from scipy.ndimage import distance_transform_edt
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from mmseg_diff.guidance.windows import blur, enlarge, expand_window, pool
from mmseg_diff.tiling.rescale import shift_slice

STRIDE = 2
#: No pixel changes that is farther than this from a mark.
REACH = 128
COVER_MARGIN = 4
_PATH_WEIGHT, _LOGIT_WEIGHT, _COLOUR_WEIGHT = 0.5, 0.3, 0.4
_BASE_HEIGHT, _HEIGHT_PER_DEFICIT = 3.4, 1.4
_CELL_SIDE, _FADE_WIDTH = 256, 24
_MIN_LOG_PROBABILITY = -12
_CACHED_PIECE_COUNT = 1024  # A click takes 70 kB, and the largest piece four times that.
_NEIGHBOUR_OFFSETS = ((0, 1), (1, -1), (1, 0), (1, 1))

#: Returns the (C, h, w) logits and the normalised (K, h, w) image and height of a window.
type ReadPlanes = Callable[[slice, slice], tuple[np.ndarray, np.ndarray]]


#: Maps arrays of rows and columns to a mask.
type Region = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class MarkSeeds:
    """How a mark spreads.

    Attributes:
        points: The (n, 2) rows and columns from which it spreads.
        covers: Where it replaces earlier marks. That is within ``COVER_MARGIN`` of ``bounds``.
        excludes: Where it must not spread, such as the holes of a polygon.
        is_area: A polygon states the object's extent, so its distances count double.
    """

    class_index: int
    points: np.ndarray
    bounds: tuple[slice, slice]
    covers: Region | None = None
    excludes: Region | None = None
    is_area: bool = False


class _Piece(NamedTuple):
    """The pixels of one mark in one cell of a fixed grid. It spreads alike in any window."""

    seeds: tuple[tuple[int, int], ...]
    mark: MarkSeeds


def _compute_affinity(
    logits: np.ndarray, pixels: np.ndarray, seeds: np.ndarray, class_index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the affinity to the nearest seed, and the logit that the class lacks at that seed.

    Args:
        seeds: (n, 2) rows and columns. They and the results are at ``STRIDE``.
    """
    logits = pool(logits - logits.max(0), STRIDE).clip(_MIN_LOG_PROBABILITY)
    pixels, shape = blur(pool(pixels, STRIDE), 1), logits.shape[1:]
    seed_indices = np.ravel_multi_index(tuple(seeds.T), shape)
    path, _, nearest = dijkstra(
        _build_graph(pixels), False, seed_indices, return_predecessors=True, min_only=True
    )

    def measure_difference(planes: np.ndarray) -> np.ndarray:
        at_seed = planes.reshape(len(planes), -1)[:, nearest].reshape(planes.shape)
        return np.sqrt(np.square(planes - at_seed).mean(0))

    is_unmarked = np.ones(shape, bool)
    is_unmarked.flat[seed_indices] = False
    distance = _PATH_WEIGHT * path.reshape(shape) + _COLOUR_WEIGHT * measure_difference(pixels)
    distance += _LOGIT_WEIGHT * measure_difference(logits - logits.mean(0))
    fade = ((REACH - STRIDE * distance_transform_edt(is_unmarked)) / _FADE_WIDTH).clip(0, 1)
    deficit = logits.max(0) - logits[class_index]
    return np.exp(-distance) * fade, deficit.ravel()[nearest].reshape(shape)


def _build_graph(pixels: np.ndarray) -> csr_array:
    """Join each pixel to its eight neighbours, at the cost of their difference."""
    height, width = pixels.shape[1:]
    indices = np.arange(height * width, dtype=np.int32).reshape(height, width)
    sources, targets, costs = [], [], []
    for y, x in _NEIGHBOUR_OFFSETS:
        source = slice(0, height - y), slice(max(-x, 0), width - max(x, 0))
        target = slice(y, height), slice(max(x, 0), width + min(x, 0))
        sources.append(indices[source].ravel())
        targets.append(indices[target].ravel())
        difference = pixels[:, *source] - pixels[:, *target]
        costs.append(np.sqrt(np.square(difference).sum(0)).ravel() + 1e-6)
    edges = np.concatenate(sources), np.concatenate(targets)
    return csr_array((np.concatenate(costs), edges), shape=(indices.size, indices.size))


class Corrections:
    """The marks on a scene. Their order matters only where one covers another."""

    def __init__(self, read_planes: ReadPlanes, shape: Sequence[int]) -> None:
        self._read_planes, self._shape = read_planes, shape
        self._pieces: dict[tuple[int, ...], list[_Piece]] = {}
        self._undo_log: list[dict[tuple[int, ...], list[_Piece]]] = []
        self._spread_piece = lru_cache(_CACHED_PIECE_COUNT)(self._compute_spread)

    def add_mark(self, mark: MarkSeeds) -> None:
        seeds_by_cell: dict[tuple[int, ...], list] = defaultdict(list)
        seeds = mark.points.clip(0, np.subtract(self._shape, 1)).astype(int) // STRIDE * STRIDE
        for row, column in np.unique(seeds, axis=0).tolist():
            seeds_by_cell[row // _CELL_SIDE, column // _CELL_SIDE].append((row, column))
        cells = {
            *seeds_by_cell,
            *(self._pieces.keys() & self._iterate_cells(*mark.bounds, COVER_MARGIN)),
        }
        self._undo_log.append({cell: self._pieces.get(cell, []) for cell in cells})
        for cell, pieces in self._undo_log[-1].items():
            pieces = [_remove_covered_seeds(piece, mark) for piece in pieces]
            pieces.append(_Piece(tuple(seeds_by_cell[cell]), mark))
            self._pieces[cell] = [piece for piece in pieces if piece.seeds]

    def remove_last_mark(self) -> None:
        self._pieces |= self._undo_log.pop()

    def _iterate_cells(self, rows: slice, columns: slice, margin: int) -> Iterator[tuple[int, ...]]:
        window = expand_window(rows, columns, margin + STRIDE, self._shape)
        return product(*(range(s.start // _CELL_SIDE, s.stop // _CELL_SIDE + 1) for s in window))

    def apply(self, logits: np.ndarray, rows: slice, columns: slice) -> None:
        """Update a window's logits in place. Between two classes, the nearer mark decides."""
        context = expand_window(rows, columns, STRIDE, self._shape)
        y, x = (slice(s.start // STRIDE, -(-s.stop // STRIDE)) for s in context)
        spreads: dict[int, np.ndarray] = defaultdict(
            lambda: np.zeros((2, y.stop - y.start, x.stop - x.start), np.float32)
        )
        for cell in self._iterate_cells(*context, REACH):
            for piece in self._pieces.get(cell, ()):
                extent = [
                    slice(s.start // STRIDE, -(-s.stop // STRIDE)) for s in self._get_extent(piece)
                ]
                overlap = [
                    slice(max(a.start, b.start), min(a.stop, b.stop))
                    for a, b in zip(extent, (y, x), strict=True)
                ]
                if all(s.start < s.stop for s in overlap):
                    source, target = (
                        [shift_slice(s, -o.start) for s, o in zip(overlap, origin, strict=True)]
                        for origin in (extent, (y, x))
                    )
                    spread = spreads[piece.mark.class_index][:, *target]
                    np.maximum(spread, self._spread_piece(piece)[:, *source], out=spread)
        if spreads:
            max_affinity = np.max([affinity for affinity, _ in spreads.values()], 0)
            core = shift_slice(rows, -y.start * STRIDE), shift_slice(columns, -x.start * STRIDE)
            for class_index, (affinity, gain) in spreads.items():
                logits[class_index] += enlarge(gain * (affinity == max_affinity), STRIDE)[core]

    def _get_extent(self, piece: _Piece) -> tuple[slice, slice]:
        rows, columns = (slice(min(v), max(v) + STRIDE) for v in zip(*piece.seeds, strict=True))
        return expand_window(rows, columns, REACH, self._shape)

    def _compute_spread(self, piece: _Piece) -> np.ndarray:
        """Return the affinity to the piece, from 0 to 1, and its class's gain, at ``STRIDE``."""
        (rows, columns), mark = self._get_extent(piece), piece.mark
        padding = [(0, 0), (0, rows.stop % STRIDE), (0, columns.stop % STRIDE)]
        logits, pixels = (np.pad(v, padding, "edge") for v in self._read_planes(rows, columns))
        seeds = np.subtract(piece.seeds, (rows.start, columns.start)) // STRIDE
        affinity, deficit = _compute_affinity(logits, pixels, seeds, mark.class_index)
        affinity **= 2 if mark.is_area else 1
        if mark.excludes:
            y, x = np.indices(affinity.shape) * STRIDE + STRIDE / 2
            affinity[mark.excludes(y + rows.start, x + columns.start)] = 0
        gain = affinity * (_BASE_HEIGHT + _HEIGHT_PER_DEFICIT * deficit)
        return np.stack([affinity, gain]).astype(np.float16)


def _remove_covered_seeds(piece: _Piece, mark: MarkSeeds) -> _Piece:
    if mark.covers is None or mark.class_index == piece.mark.class_index:
        return piece
    rows, columns = np.transpose(piece.seeds) + STRIDE / 2
    return piece._replace(seeds=tuple(compress(piece.seeds, ~mark.covers(rows, columns))))
