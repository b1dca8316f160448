"""Operations on (..., h, w) planes that the guidance methods share."""

from collections.abc import Iterator, Sequence
from itertools import product

import cv2
import numpy as np

from mmseg_diff.tiling.rescale import ReadArray, split_slice

_TILE_VALUES = 1 << 23


def iterate_tiles(shape: Sequence[int], depth: int) -> Iterator[tuple[slice, slice]]:
    """Cover a scene with tiles whose sides are multiples of 128, for ``depth`` values a pixel."""
    side = min(max(int((_TILE_VALUES / depth) ** 0.5) // 128, 1) * 128, 1024)
    rows, columns = (split_slice(slice(0, length), side) for length in shape)
    return product(rows, columns)


def expand_window(
    rows: slice, columns: slice, margin: int, shape: Sequence[int]
) -> tuple[slice, slice]:
    """Return the window with ``margin`` pixels on each side, as far as the scene extends."""
    rows, columns = (
        slice(max(indices.start - margin, 0), min(indices.stop + margin, length))
        for indices, length in zip((rows, columns), shape, strict=True)
    )
    return rows, columns


def read_padded(
    read: ReadArray, rows: slice, columns: slice, margin: int, shape: Sequence[int]
) -> np.ndarray:
    """Read a window with its margin, and repeat the scene's border where it extends outside."""
    inside = expand_window(rows, columns, margin, shape)
    values = read(*inside)
    padding = [
        (available.start - requested.start + margin, requested.stop + margin - available.stop)
        for requested, available in zip((rows, columns), inside, strict=True)
    ]
    return np.pad(values, [(0, 0)] * (values.ndim - 2) + padding, "edge")


def blur(planes: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian filter whose kernel ends at three times ``sigma``."""
    size = 2 * int(3 * sigma) + 1
    flat = planes.astype(np.float32, copy=False).reshape(-1, *planes.shape[-2:])
    return np.stack([cv2.GaussianBlur(p, (size, size), sigma) for p in flat]).reshape(planes.shape)


def pool(planes: np.ndarray, stride: int) -> np.ndarray:
    """Average over blocks of ``stride`` pixels a side, which must divide the planes' sides."""
    height, width = (side // stride for side in planes.shape[-2:])
    flat = planes.astype(np.float32, copy=False).reshape(-1, *planes.shape[-2:])
    pooled = [cv2.resize(p, (width, height), interpolation=cv2.INTER_AREA) for p in flat]
    return np.stack(pooled).reshape(*planes.shape[:-2], height, width)


def enlarge(plane: np.ndarray, stride: int) -> np.ndarray:
    """Interpolate a plane bilinearly to ``stride`` times its size."""
    return cv2.resize(plane.astype(np.float32, copy=False), None, fx=stride, fy=stride)


def compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(0)
    shifted -= np.log(np.exp(shifted).sum(0))
    return shifted
