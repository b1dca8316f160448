"""The positions of the windows on a scene, and their blending weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

import torch
from torch import Tensor

from mmseg_diff.errors import ConfigError

_PANEL_WIDTH = 8192
_PANEL_VALUES = 1 << 25


def fit_window(length: int, max_side: int, overlap: int, unit: int) -> tuple[int, int]:
    """The side and stride of the fewest, then smallest, windows that cover a length."""
    if length <= max_side:
        return length, length
    window_count = ceil((length - overlap) / (max_side - overlap))
    side = min(unit * ceil(((length - overlap) / window_count + overlap) / unit), max_side)
    return side, side - overlap


class Axis:
    """Windows along one side. The last ends at the edge; a single one may extend past it."""

    def __init__(self, length: int, window: int, stride: int, blend: str) -> None:
        if not 0 < stride <= window:
            raise ConfigError(
                "test_cfg.stride", f"is {stride}. Use 1 to the window size, {window}."
            )
        self.length, self.window = length, window
        last_start = max(length - window, 0)
        self.starts = [*range(0, last_start, stride), last_start]
        self._profile = torch.ones(window)
        if blend == "taper":
            centres = torch.arange(window) + 0.5
            edge_distance = torch.minimum(centres, window - centres) / max(window - stride, 1)
            self._profile = torch.sin(edge_distance.clamp(max=1) * torch.pi / 2).square() + 1e-4
        self._profile_sum = torch.zeros(last_start + window)
        for start in self.starts:
            self._profile_sum[start : start + window] += self._profile

    def get_weights(self, start: int) -> Tensor:
        """A window's weights. Over all windows they sum to one at each pixel."""
        return self._profile / self._profile_sum[start : start + self.window]

    def get_extent(self, starts: list[int]) -> slice:
        """The scene's pixels under some consecutive windows."""
        return slice(starts[0], min(starts[-1] + self.window, self.length))


class Block(NamedTuple):
    """Windows that are read together, and the pixels that are final once they are added.

    Attributes:
        columns: They may be empty, for windows at the left edge of a panel.
        next_left: The first window of the next block in this row and panel, if there is one.
    """

    tops: list[int]
    lefts: list[int]
    rows: slice
    columns: slice
    next_left: int | None


@dataclass(frozen=True)
class WindowGrid:
    vertical: Axis
    horizontal: Axis

    @property
    def window(self) -> tuple[int, int]:
        return self.vertical.window, self.horizontal.window

    def __len__(self) -> int:
        return len(self.vertical.starts) * len(self.horizontal.starts)

    def iterate_blocks(
        self, window_count: int, channels: int, max_pixels: int | None = None, margin: int = 0
    ) -> Iterator[Block]:
        """Blocks of about ``window_count`` windows, in row-major order in each vertical panel.

        Panels bound the memory on a wide scene. Windows that overlap two panels run in both.

        Args:
            max_pixels: Limits the total area of a block's windows. Without it, a block is as wide
                as its panel.
            margin: The number of columns left of each panel that its windows must complete too.
        """
        horizontal, vertical = self.horizontal, self.vertical
        max_panel_width = min(_PANEL_WIDTH, _PANEL_VALUES // (channels * vertical.window))
        panel_count = -(-horizontal.length // max(max_panel_width, 4 * horizontal.window))
        edges = [horizontal.length * panel // panel_count for panel in range(panel_count + 1)]
        max_count = max(max_pixels // prod(self.window), 1) if max_pixels else len(self)
        ends = [*vertical.starts, vertical.length]
        for left, right in pairwise(edges):
            lefts = [x for x in horizontal.starts if left - margin - horizontal.window < x < right]
            row_count = max(min(window_count, max_count) // len(lefts), 1)
            groups = [lefts[index : index + max_count] for index in range(0, len(lefts), max_count)]
            next_lefts = [*lefts[max_count::max_count], None]
            for first_row in range(0, len(vertical.starts), row_count):
                tops = vertical.starts[first_row : first_row + row_count]
                rows = slice(tops[0], ends[first_row + len(tops)])
                for group, next_left in zip(groups, next_lefts, strict=True):
                    columns = slice(max(group[0], left), max(next_left or right, left))
                    yield Block(tops, group, rows, columns, next_left)
