"""Blending the predictions of overlapping windows, in time linear in area and bounded memory."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmseg_diff.tiling.grid import Block, WindowGrid


class StitchedBlock(NamedTuple):
    """A finished part of the scene: its (bands, h, w) input and (C, h, w) probabilities."""

    rows: slice
    columns: slice
    pixels: Tensor
    probabilities: Tensor


def stitch(
    predict: Callable[[Tensor], Tensor],
    read: Callable[[slice, slice], Tensor],
    grid: WindowGrid,
    channels: int,
    batch_size: int,
    device: torch.device | str = "cpu",
    max_block_pixels: int | None = None,
    margin: int = 0,
) -> Iterator[StitchedBlock]:
    """Yield blocks that cover the scene once. Windows with no valid pixel are skipped.

    Args:
        predict: Maps (B, bands, h, w) windows to (B, channels, h, w) values.
        read: Gives the (bands, h, w) pixels in some rows and columns, with NaN in the first band
            where there is no data. After the first block, it runs one ahead on a second thread.
        margin: A block's ``probabilities`` then begin this many rows and columns before its
            ``rows`` and ``columns``, with zeros outside the scene.
    """
    height, width = grid.window
    blocks = grid.iterate_blocks(4 * batch_size, channels, max_block_pixels, margin)
    # Partial sums for the next block below, by its first column, and for the one to the right.
    pending_rows: dict[int, Tensor] = {}
    pending_columns = None
    for block, pixels, has_data in _read_ahead(read, grid, blocks):
        top, left = block.tops[0], block.lefts[0]
        padded_sum = torch.zeros(channels, *(n + margin for n in has_data.shape), device=device)
        weighted_sum = padded_sum[:, margin:, margin:]
        if top > 0:
            _add_at_origin(padded_sum[:, :, margin:], pending_rows.pop(left))
        if pending_columns is not None:
            _add_at_origin(padded_sum, pending_columns)
        row_weights = {y: grid.vertical.get_weights(y).to(device)[:, None] for y in block.tops}
        column_weights = {x: grid.horizontal.get_weights(x).to(device) for x in block.lefts}
        views = {
            (y, x): (..., slice(y - top, y - top + height), slice(x - left, x - left + width))
            for y in block.tops
            for x in block.lefts
        }
        corners = [corner for corner, view in views.items() if has_data[view].any()]
        device_pixels = pixels.to(device)
        for start in range(0, len(corners), batch_size):
            batch = corners[start : start + batch_size]
            values = predict(torch.stack([device_pixels[views[corner]] for corner in batch]))
            for (y, x), value in zip(batch, values, strict=True):
                weighted_sum[views[y, x]].addcmul_(value, row_weights[y] * column_weights[x])
            del values, value  # Frees them before the next forward pass.
        final_height, final_width = (
            block.rows.stop - top,
            (block.next_left or grid.horizontal.length) - left,
        )
        if block.rows.stop < grid.vertical.length:
            pending_rows[left] = padded_sum[:, final_height:, margin : margin + final_width].clone()
        pending_columns = padded_sum[:, :, final_width:].clone() if block.next_left else None
        start, stop = block.columns.start - left, block.columns.stop - left
        if start < stop:
            yield StitchedBlock(
                block.rows,
                block.columns,
                pixels[:, :final_height, start:stop],
                padded_sum[:, : final_height + margin, start : stop + margin],
            )


def _add_at_origin(total: Tensor, part: Tensor) -> None:
    total[:, : part.shape[1], : part.shape[2]] += part


def compute_argmax(probabilities: Tensor) -> Tensor:
    """Return ``argmax(0)`` as uint8. On a CPU, torch's is ten times slower along this axis."""
    maximum = probabilities.amax(0)
    precedes_maximum = probabilities[0] != maximum
    index = precedes_maximum.to(torch.uint8)
    for plane in probabilities[1:-1]:
        precedes_maximum &= plane != maximum
        index += precedes_maximum.view(torch.uint8)
    return index


def pad_to_window(pixels: Tensor, window: tuple[int, int]) -> Tensor:
    """Extend (..., h, w) pixels with nodata, to at least the size of ``window``."""
    bottom_padding, right_padding = (
        max(side - n, 0) for side, n in zip(window, pixels.shape[-2:], strict=True)
    )
    return (
        F.pad(pixels, (0, right_padding, 0, bottom_padding), value=torch.nan)
        if bottom_padding or right_padding
        else pixels
    )


def _read_ahead(
    read: Callable[[slice, slice], Tensor], grid: WindowGrid, blocks: Iterator[Block]
) -> Iterator[tuple[Block, Tensor, np.ndarray]]:
    def load_block(block: Block) -> tuple[Block, Tensor, np.ndarray]:
        pixels = read(grid.vertical.get_extent(block.tops), grid.horizontal.get_extent(block.lefts))
        pixels = pad_to_window(pixels, grid.window)
        # NumPy, because a torch operation would start a second thread pool.
        return block, pixels, ~np.isnan(pixels[0].numpy())

    current = load_block(next(blocks))  # A scene of one block starts no thread.
    with ThreadPoolExecutor(1) as reader:
        for block in blocks:
            future = reader.submit(load_block, block)
            yield current
            current = future.result()
    yield current
