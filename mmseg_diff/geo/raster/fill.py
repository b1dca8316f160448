"""Undeclared fill: the black or white that pads a survey to its raster's edge."""

import heapq
import zlib
from collections.abc import Callable
from itertools import product

import numpy as np
from rasterio.windows import Window
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mmseg_diff.geo.raster.windows import get_full_window, shift_window

PixelReader = Callable[[Window], np.ndarray]
BlockIndex = tuple[int, int]

_FILL_VALUES = (0, 1, 255, 32767, 65535)
_MIN_EDGE_LENGTH, _MIN_RINGING_AREA = 16, 3072
#: JPEG artefacts stay within one minimum coded unit of the boundary.
_ARTEFACT_WIDTH = 16
# Differences from the fill value, in digital numbers.
_LOSSY_TOLERANCE, _CLIPPING_TOLERANCE, _ARTEFACT_TOLERANCE = 2, 8, 24


def find_fill_regions(
    read: PixelReader,
    shape: tuple[int, int],
    is_lossy: bool,
    nodata: float | None,
    window: Window | None = None,
) -> list["FillRegion"]:
    """Return the fill of each value. If the raster's edge has none, nothing else is read.

    Args:
        read: Returns the stored values of a window, with shape (bands, height, width).
        nodata: The declared nodata value, whose compression artefacts are fill as well.
        window: The only part that will be read. Fill in it must cross its edge too.
    """
    window = window or get_full_window(shape)
    edge_pixels = _read_edge_pixels(
        lambda part: read(shift_window(part, window)), (window.height, window.width)
    )
    tolerance = _LOSSY_TOLERANCE if is_lossy and edge_pixels.dtype == np.uint8 else 0
    regions = []
    for value in _FILL_VALUES:
        if (value == 1 and edge_pixels.dtype.kind != "f") or (value == nodata and not tolerance):
            continue
        if _match_value(edge_pixels, value, tolerance).sum() >= _MIN_EDGE_LENGTH:
            regions.append(FillRegion(read, shape, value, tolerance, len(edge_pixels), nodata))
    return [region for region in regions if region.block_masks]


def _read_edge_pixels(read: PixelReader, shape: tuple[int, int]) -> np.ndarray:
    """Return the first and last rows, and the sides, which are sampled in a tall raster."""
    height, width = shape
    if height * width <= 512 * 512:
        pixels = read(get_full_window(shape))
        return np.hstack([pixels[:, 0], pixels[:, -1], pixels[:, :, 0], pixels[:, :, -1]])
    step = max(height // 16, 128)
    sides = [
        Window(left, top, 1, min(128, height - top))
        for top, left in product(range(0, height, step), (0, width - 1))
    ]
    windows = [Window(0, 0, width, 1), *sides, Window(0, height - 1, width, 1)]
    return np.hstack([pixels.reshape(len(pixels), -1) for pixels in map(read, windows)])


def _match_value(pixels: np.ndarray, value: int, tolerance: int) -> np.ndarray:
    """Return where all bands are within ``tolerance`` of ``value``."""
    return (pixels.min(0) >= value - tolerance) & (pixels.max(0) <= value + tolerance)


class FillRegion:
    """The connected components of ``value`` that are fill, and not saturated or dark ground.

    Fill has a long contact with the raster's edge and an abrupt, regular boundary. Components
    are traced from the edge block by block, so the rest of the raster is never read.

    Attributes:
        block_masks: The compressed mask of each block that contains fill.
    """

    def __init__(
        self,
        read: PixelReader,
        shape: tuple[int, int],
        value: int,
        tolerance: int,
        band_count: int,
        nodata: float | None,
    ) -> None:
        self._read, self._shape, self._value, self._tolerance = read, shape, value, tolerance
        self._block_size = 512 if band_count <= 32 else 128
        self._is_declared, self._has_artefacts = value == nodata, tolerance > 0
        self._may_ring = tolerance > 0
        self.block_masks: dict[BlockIndex, bytes] = {}
        first_labels, components, statistics = self._trace_components()
        if first_labels:
            self._select_fill(first_labels, components, statistics)

    def read_mask(self, window: Window) -> np.ndarray:
        """Return where ``window`` is fill."""
        if not self._has_artefacts:
            return self._assemble_mask(window)
        margin = _ARTEFACT_WIDTH
        left, top, width, height = window.flatten()
        padded = Window(left - margin, top - margin, width + 2 * margin, height + 2 * margin)
        padded = padded.intersection(get_full_window(self._shape))
        mask = self._assemble_mask(padded)
        if mask.any() and not mask.all():
            # Chroma is subsampled and bleeds further, so compare the mean of the bands.
            difference = np.abs(self._read(padded).mean(0, np.float32) - self._value)
            mask = ndimage.binary_dilation(
                mask, iterations=margin, mask=difference <= _ARTEFACT_TOLERANCE
            )
        return mask[_get_relative_slices(window, padded)]

    def _assemble_mask(self, window: Window) -> np.ndarray:
        mask, size = np.zeros((window.height, window.width), bool), self._block_size
        ranges = (range(start // size, -(-stop // size)) for start, stop in window.toranges())
        for index in self.block_masks.keys() & product(*ranges):
            block = self._get_block_window(index)
            overlap = block.intersection(window)
            mask[_get_relative_slices(overlap, window)] = self._decompress_mask(index)[
                _get_relative_slices(overlap, block)
            ]
        return mask

    def _get_block_window(self, index: tuple[int, ...]) -> Window:
        size = self._block_size
        top, left = index[0] * size, index[1] * size
        return Window(left, top, min(size, self._shape[1] - left), min(size, self._shape[0] - top))

    def _decompress_mask(self, index: BlockIndex) -> np.ndarray:
        block = self._get_block_window(index)
        bits = np.frombuffer(zlib.decompress(self.block_masks[index]), np.uint8)
        return np.unpackbits(bits.reshape(block.height, -1), 1, block.width).view(bool)

    def _trace_components(self) -> tuple[dict[BlockIndex, int], np.ndarray, np.ndarray]:
        """Label the blocks that ``value`` reaches from the edge, in row order where possible.

        Returns:
            The number of each block's first label, and each label's component and statistics.
        """
        rows, columns = (range(-(-side // self._block_size)) for side in self._shape)
        pending = sorted({*product((0, rows[-1]), columns), *product(rows, (0, columns[-1]))})
        visited, label_count = set(pending), 0
        first_labels, statistics, links = {}, [], [np.empty((2, 0), int)]
        open_sides: dict[tuple[BlockIndex, BlockIndex], np.ndarray] = {}
        while pending:
            row, column = index = heapq.heappop(pending)
            pixels = self._read(self._get_block_window(index))
            mask = _match_value(pixels, self._value, self._tolerance)
            labels, count = _label_boundary_components(mask)
            if not count:
                continue
            self.block_masks[index], first_labels[index] = _compress_mask(mask), label_count
            neighbours = (row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)
            is_edge = [r not in rows or c not in columns for r, c in neighbours]
            statistics.append(self._measure_labels(pixels, mask, labels, count, is_edge))
            for neighbour, side, is_outside in zip(
                neighbours, _get_sides(labels), is_edge, strict=True
            ):
                if is_outside or not side.any():
                    continue
                numbers = np.where(side > 0, side.astype(int) - 1 + label_count, -1)
                if (facing := open_sides.pop((neighbour, index), None)) is not None:
                    pairs = np.stack([numbers, facing])
                    is_new = np.diff(pairs, prepend=-1).any(0)
                    links.append(pairs[:, is_new & (pairs.min(0) >= 0)])
                else:
                    open_sides[index, neighbour] = numbers
                if neighbour not in visited:
                    visited.add(neighbour)
                    heapq.heappush(pending, neighbour)
            label_count += count
        pairs = np.hstack(links)
        graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (label_count, label_count))
        return (
            first_labels,
            connected_components(graph, directed=False)[1],
            np.hstack([np.empty((7, 0), int), *statistics]),
        )

    def _measure_labels(
        self,
        pixels: np.ndarray,
        mask: np.ndarray,
        labels: np.ndarray,
        count: int,
        is_edge: list[bool],
    ) -> np.ndarray:
        """Return the pixel counts that ``_select_fill`` unpacks, with one column per label."""

        def count_labels(*arrays: np.ndarray) -> np.ndarray:
            values = np.concatenate([np.empty(0, int), *arrays], axis=None, dtype=int)
            return np.bincount(values, minlength=count + 1)[1:]

        edges = [side for side, flag in zip(_get_sides(labels), is_edge, strict=True) if flag]
        corners = [
            labels[-r, -c] for r, c in product((0, 1), (0, 1)) if is_edge[r] & is_edge[2 + c]
        ]
        area = np.array([mask.size]) if mask.all() else count_labels(labels)
        statistics = [area, count_labels(*edges), count_labels(*corners)]
        # A colour image may be a lossless copy of a JPEG.
        self._may_ring |= pixels.dtype == np.uint8 and len(pixels) > 1
        if mask.all():
            return np.vstack([*statistics, np.zeros((4, count), int)])
        # Specks would take the surroundings of the large component beside them.
        labels = np.where(np.append(False, area >= area.max() / 16)[labels], labels, 0)
        is_clipped = _match_value(pixels, self._value, _CLIPPING_TOLERANCE)
        is_clipped &= pixels.dtype.kind != "f"
        for distance in (1, _ARTEFACT_WIDTH):
            ring = ndimage.maximum_filter(labels, 2 * distance + 1)
            ring[ndimage.maximum_filter(labels > 0, 2 * distance - 1)] = 0
            statistics += [count_labels(ring), count_labels(ring[is_clipped])]
        return np.vstack(statistics)

    def _select_fill(
        self, first_labels: dict[BlockIndex, int], components: np.ndarray, statistics: np.ndarray
    ) -> None:
        """Reduce ``block_masks`` to the components that are fill."""
        area, contact, corners, boundary, clipped_boundary, ring, clipped_ring = (
            np.bincount(components, weights) for weights in statistics
        )
        # Saturated or dark ground fades into its surroundings, or is riddled with noise.
        is_abrupt = (clipped_boundary <= boundary / 2) & (
            (boundary <= 4 * contact) | (boundary <= area / 10)
        )
        # JPEG artefacts fade too, so they need a larger and more regular component.
        is_ringing = (clipped_ring <= ring / 2) & (area >= _MIN_RINGING_AREA)
        is_ringing &= ((boundary <= 2.5 * contact) | (boundary <= area / 25)) & self._may_ring
        is_plausible = (is_abrupt | is_ringing) & (contact >= _MIN_EDGE_LENGTH)
        side = min(sum(self._shape) / 2, 4096)
        is_fill = is_plausible & (contact >= side * np.where(corners, 0.25, 0.5))
        if is_fill.any():
            is_fill |= is_plausible & (corners > 0)
        if self._is_declared:
            is_fill = contact >= _MIN_EDGE_LENGTH
        self._has_artefacts |= bool(clipped_boundary[is_fill].sum() > boundary[is_fill].sum() / 2)
        for index, first_label in first_labels.items():
            labels, count = _label_boundary_components(self._decompress_mask(index))
            is_selected = is_fill[components[first_label : first_label + count]]
            if not is_selected.any():
                del self.block_masks[index]
            elif not labels.all():
                self.block_masks[index] = _compress_mask(np.append(False, is_selected)[labels])


def _label_boundary_components(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Number, from 1, the components that touch a side of ``mask``. All else is 0."""
    if mask.all() or not mask.any():
        return mask.view(np.uint8), int(mask[0, 0])
    labels, count = ndimage.label(mask)
    touching = np.setdiff1d(np.concatenate(_get_sides(labels)), 0)
    numbers = np.zeros(count + 1, np.int32)
    numbers[touching] = np.arange(1, len(touching) + 1)
    return numbers[labels], len(touching)


def _get_sides(values: np.ndarray) -> list[np.ndarray]:
    return [values[0], values[-1], values[:, 0], values[:, -1]]


def _compress_mask(mask: np.ndarray) -> bytes:
    return zlib.compress(np.packbits(mask, 1).tobytes(), 1)


def _get_relative_slices(inner: Window, outer: Window) -> tuple[slice, slice]:
    top, left = inner.row_off - outer.row_off, inner.col_off - outer.col_off
    return slice(top, top + inner.height), slice(left, left + inner.width)
