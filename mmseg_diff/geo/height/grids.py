"""Filtering, interpolation and integration of small float32 grids."""

from functools import lru_cache

import numpy as np
from scipy import fft, ndimage


def filter_median(values: np.ndarray, size: int) -> np.ndarray:
    """Apply a median along each axis in turn, which is much faster than a square median.

    NaN is ignored, and remains where no valid value is near.
    """
    if not values.size:
        return values
    margin = size // 2
    for _ in range(2):
        padded = values.T.take(_get_reflected_indices(len(values), margin), axis=1)
        line = padded.ravel()
        # Alternating infinities cancel out in a median.
        nan_indices = np.flatnonzero(np.isnan(line))
        line[nan_indices[::2]], line[nan_indices[1::2]] = np.inf, -np.inf
        filtered = ndimage.median_filter(line, size).reshape(padded.shape)
        filtered[np.isinf(filtered)] = np.nan
        values = filtered[:, margin:-margin]
    return values


@lru_cache(64)
def _get_reflected_indices(length: int, margin: int) -> np.ndarray:
    """On a small grid, ``np.pad`` takes longer than the filter."""
    return np.pad(np.arange(length), margin, "reflect")


def fill_smoothly(values: np.ndarray) -> np.ndarray:
    """Interpolate NaN from an image pyramid (pull-push). The result is 0 if no value is valid."""
    valid_mask = ~np.isnan(values)
    if valid_mask.all() or not valid_mask.any():
        return np.where(valid_mask, values, 0)
    return _fill_pyramid(np.where(valid_mask, values, 0), valid_mask.astype(np.float32))


def _fill_pyramid(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if sums.size == 1 or weights.min() >= 1:
        return sums / weights
    coarse = _fill_pyramid(_sum_blocks(sums), _sum_blocks(weights))
    upsampled = _upsample_rows(_upsample_rows(coarse.T).T)[: sums.shape[0], : sums.shape[1]]
    return sums / np.maximum(weights, 1) + np.maximum(1 - weights, 0) * upsampled


def _sum_blocks(values: np.ndarray) -> np.ndarray:
    for _ in range(2):
        sums = values[::2].copy()
        sums[: len(values) // 2] += values[1::2]
        values = sums.T
    return values


def _upsample_rows(values: np.ndarray) -> np.ndarray:
    """Double the row count by linear interpolation."""
    upsampled, quarter_steps = values.repeat(2, 0), (values[1:] - values[:-1]) / 4
    upsampled[1:-1:2] += quarter_steps
    upsampled[2::2] -= quarter_steps
    return upsampled


def integrate_slopes(row_slopes: np.ndarray, column_slopes: np.ndarray) -> np.ndarray:
    """Return the zero-mean surface whose ``np.diff`` along each axis fits the slopes best.

    This is Poisson's equation with Neumann boundaries, which the cosine transform diagonalises.
    """
    zero = np.float32(0)
    divergence = np.diff(row_slopes, axis=0, prepend=zero, append=zero).astype(float)
    divergence += np.diff(column_slopes, axis=1, prepend=zero, append=zero)
    eigenvalues = np.add.outer(
        *(2 * np.cos(np.pi * np.arange(n) / n) - 2 for n in divergence.shape)
    )
    eigenvalues[0, 0] = np.inf
    spectrum = fft.dctn(divergence, overwrite_x=True)
    spectrum /= eigenvalues
    return fft.idctn(spectrum, overwrite_x=True).astype(np.float32)
