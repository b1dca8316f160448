"""Registration of an old map to the model's map, by an offset that varies smoothly."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import numpy as np
from scipy import fft

from mmseg_diff.guidance.windows import blur, pool, read_padded
from mmseg_diff.tiling.rescale import ReadArray

MAX_OFFSET = 32
_CELL_SIDE, _STRIDE = 128, 2
_NEIGHBOUR_RADIUS = 4
# In cells. The wide kernel decides where the nearest cells have no class boundaries.
_NARROW_SIGMA, _WIDE_SIGMA, _WIDE_WEIGHT = 0.8, 2.5, 0.1
_CACHED_CELL_COUNT = 1 << 14


class RegisteredPrior:
    """Reads an old map, moved so that its class boundaries lie on the model's.

    Each cell of a fixed grid has one offset, from the cross-correlation of the two maps around it.
    Offsets are interpolated between the cells, so a pixel's result is the same in any window.

    Args:
        read_probabilities: Returns the model's (C, h, w) probabilities in a window.
        read_prior: Returns (h, w) class indices. An index from C upwards is not a class.
    """

    def __init__(
        self, read_probabilities: ReadArray, read_prior: ReadArray, shape: Sequence[int]
    ) -> None:
        self._read_probabilities, self._read_prior = read_probabilities, read_prior
        self._shape, self._cell_counts = shape, [-(-length // _CELL_SIDE) for length in shape]
        self._correlate_cell = lru_cache(_CACHED_CELL_COUNT)(self._compute_correlation)
        self._register_cell = lru_cache(_CACHED_CELL_COUNT)(self._estimate_offset)

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        prior = read_padded(self._read_prior, rows, columns, MAX_OFFSET, self._shape)
        y, x = np.rint(self.compute_offsets(rows, columns)).astype(np.int32) + MAX_OFFSET
        y += np.arange(len(y), dtype=np.int32)[:, None]
        x += np.arange(x.shape[1], dtype=np.int32)
        return prior.take(y * prior.shape[1] + x)

    def compute_offsets(self, rows: slice, columns: slice) -> np.ndarray:
        """Return (2, h, w): the rows and columns from each pixel to its position in the prior."""
        return self._interpolate(rows, columns, 1, slice(0, 2))

    def compute_match(self, rows: slice, columns: slice, stride: int) -> np.ndarray:
        """Return how well the boundaries match within some 300 px: 0 by chance, and 1 exactly."""
        return self._interpolate(rows, columns, stride, slice(2, 3))[0]

    def _interpolate(self, rows: slice, columns: slice, stride: int, planes: slice) -> np.ndarray:
        cells, weights = [], []
        for indices, count in zip((rows, columns), self._cell_counts, strict=True):
            centres = np.arange(indices.start, indices.stop, stride) + stride / 2
            centres = (centres / _CELL_SIDE - 0.5).clip(0, count - 1)
            cells.append(range(int(centres[0]), int(np.ceil(centres[-1])) + 1))
            weights.append((1 - abs(centres[:, None] - cells[-1])).clip(0))
        values = np.array([[self._register_cell(y, x) for x in cells[1]] for y in cells[0]])
        return weights[0] @ np.moveaxis(values[..., planes], -1, 0) @ weights[1].T

    def _estimate_offset(self, row: int, column: int) -> list[float]:
        """Return a cell's two offsets, and the match at those offsets."""
        neighbours = (
            range(max(index - _NEIGHBOUR_RADIUS, 0), min(index + _NEIGHBOUR_RADIUS + 1, count))
            for index, count in zip((row, column), self._cell_counts, strict=True)
        )
        cells = np.array(list(product(*neighbours)))
        exponents = -0.5 * np.square(cells - (row, column)).sum(1)
        wide_weights = np.exp(exponents / _WIDE_SIGMA**2)
        weights = np.exp(exponents / _NARROW_SIGMA**2) + _WIDE_WEIGHT * wide_weights
        correlations, energies = zip(
            *(self._correlate_cell(*c) for c in cells.tolist()), strict=True
        )
        score, wide_score = np.tensordot([weights, wide_weights], correlations, 1)
        # Along a straight boundary all offsets score alike, and the smallest must win.
        distances = np.linspace(-1, 1, len(score))
        score -= (0.2 * np.ptp(score) + 1) * np.hypot(distances[:, None], distances)
        y, x = np.unravel_index(score[1:-1, 1:-1].argmax(), np.subtract(score.shape, 2))
        profiles = score[y : y + 3, x + 1], score[y + 1, x : x + 3]
        offsets = [
            _STRIDE * (index + 1 + _locate_peak(*profile)) - MAX_OFFSET
            for index, profile in zip((y, x), profiles, strict=True)
        ]
        # The constants give a match of a half to ground that has no boundaries.
        return [*offsets, (wide_score[y + 1, x + 1] + 10) / (wide_weights @ energies + 20)]

    def _compute_correlation(self, row: int, column: int) -> tuple[np.ndarray, float]:
        """Correlate a cell's boundaries with the prior's at each offset, and with themselves."""
        y, x = (slice(index * _CELL_SIDE, (index + 1) * _CELL_SIDE) for index in (row, column))
        prior = read_padded(self._read_prior, y, x, MAX_OFFSET, self._shape)
        probabilities = read_padded(self._read_probabilities, y, x, 0, self._shape)
        count = 2 * MAX_OFFSET // _STRIDE + 1
        classes = np.flatnonzero(np.bincount(prior.ravel())[: len(probabilities)])
        if not classes.size:
            return np.zeros((count, count), np.float32), 0
        one_hot = pool(prior == classes.astype(prior.dtype)[:, None, None], _STRIDE)
        pooled = pool(probabilities[classes], _STRIDE)
        edges = pooled - blur(pooled, 3)
        size = one_hot.shape[1:]
        spectrum = (fft.rfft2(one_hot) * fft.rfft2(edges, size).conj()).sum(0)
        return fft.irfft2(spectrum, size)[:count, :count].copy(), float(np.vdot(edges, pooled))


def _locate_peak(before: float, peak: float, after: float) -> float:
    """Return the vertex of the parabola through three samples, relative to the middle one."""
    curvature = before - 2 * peak + after
    return min(max(0.5 * (before - after) / curvature, -0.5), 0.5) if curvature < 0 else 0.0
