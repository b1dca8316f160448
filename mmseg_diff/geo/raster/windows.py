"""Windows that cover or sample a raster."""

from collections.abc import Iterable, Iterator

import numpy as np
from rasterio.windows import Window


def get_full_window(shape: tuple[int, ...]) -> Window:
    return Window(0, 0, shape[1], shape[0])


def iterate_blocks(
    shape: tuple[int, ...], height: int = 512, width: int = 4096
) -> Iterator[Window]:
    """Windows that cover a raster once, for a pass over it in bounded memory."""
    for top in range(0, shape[0], height):
        for left in range(0, shape[1], width):
            yield Window(left, top, min(width, shape[1] - left), min(height, shape[0] - top))


def get_sample_windows(
    shape: tuple[int, ...], windows_per_side: int = 4, size: int = 64
) -> list[Window]:
    """Return evenly spaced windows, to sample a raster of any size in constant time."""
    height, width = (n if n <= windows_per_side * size else size for n in shape)
    tops = np.unique(np.linspace(0, shape[0] - height, windows_per_side, dtype=int)).tolist()
    lefts = np.unique(np.linspace(0, shape[1] - width, windows_per_side, dtype=int)).tolist()
    return [Window(left, top, width, height) for top in tops for left in lefts]


def iterate_scattered_blocks(shape: tuple[int, ...], size: int = 512) -> Iterator[Window]:
    """Blocks that cover a raster once, in an order in which the first are spread over it."""
    row_count, column_count = (-(-side // size) for side in shape)
    for index in np.random.default_rng(0).permutation(row_count * column_count):
        top, left = (size * number for number in divmod(int(index), column_count))
        yield Window(left, top, min(size, shape[1] - left), min(size, shape[0] - top))


def list_region_blocks(region: Window) -> list[Window]:
    return [shift_window(block, region) for block in iterate_blocks((region.height, region.width))]


def shift_window(window: Window, origin: Window) -> Window:
    """Convert ``window`` from coordinates that are relative to ``origin``."""
    left, top, width, height = window.flatten()
    return Window(left + origin.col_off, top + origin.row_off, width, height)


def get_relative_window(window: Window, origin: Window) -> Window:
    """Convert ``window`` to coordinates that are relative to ``origin``."""
    left, top, width, height = window.flatten()
    return Window(left - origin.col_off, top - origin.row_off, width, height)


def intersect_windows(first: Window, second: Window) -> Window | None:
    """Unlike rasterio's function, this returns None for disjoint windows, and keeps integers."""
    (top, bottom), (left, right) = (
        (max(a[0], b[0]), min(a[1], b[1]))
        for a, b in zip(first.toranges(), second.toranges(), strict=True)
    )
    return Window(left, top, right - left, bottom - top) if top < bottom and left < right else None


def pad_window(window: Window, margin: int, shape: tuple[int, ...]) -> Window:
    """Return ``window`` with ``margin`` pixels on each side, as far as ``shape`` extends."""
    rows, columns = (
        (max(start - margin, 0), min(stop + margin, length))
        for (start, stop), length in zip(window.toranges(), shape, strict=True)
    )
    return Window(columns[0], rows[0], columns[1] - columns[0], rows[1] - rows[0])


class WindowIndex:
    """Finds the windows of a list that overlap another."""

    def __init__(self, windows: Iterable[Window]) -> None:
        ranges = np.array([window.toranges() for window in windows]).reshape(-1, 2, 2)
        self._starts, self._stops = ranges.T.copy()

    def query(self, window: Window) -> list[int]:
        start, stop = np.array(window.toranges()).T[..., None]
        return np.flatnonzero(((self._starts < stop) & (self._stops > start)).all(0)).tolist()
