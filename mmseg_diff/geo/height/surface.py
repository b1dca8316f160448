"""A grid of heights, and the evidence of whether they are elevations.

Heights are compared in units of ``height_scale``, a quarter of the height of tall objects, since
their physical unit may be unknown. Widths are in units of ``ground_window``, typically 100 m.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
from rasterio.windows import Window
from scipy import ndimage

from mmseg_diff.geo.height.ground import GroundSurface
from mmseg_diff.geo.raster.windows import get_full_window, get_sample_windows, iterate_blocks

type WindowReader = Callable[[Window], np.ndarray]

_BARE_GROUND_TOLERANCE = 0.04
_ZERO_TOLERANCE = 0.15
_MIN_OBJECT_HEIGHT = 0.6
_MAX_ROOF_HEIGHT = 8
_MIN_PLACEHOLDER_PIXELS = 256 * 256
_MIN_ZERO_FRACTION = 0.002


def sample_grid(read: WindowReader, shape: tuple[int, ...]) -> np.ndarray:
    """Return the flattened values at evenly spread pixels, which depend only on ``shape``."""
    if max(shape) <= 640:
        stride = -(-max(shape) // 128)
        return read(get_full_window(shape))[::stride, ::stride].ravel()
    windows = get_sample_windows(shape, 6, 32)
    return np.concatenate([read(window)[::2, ::2] for window in windows], axis=None)


def has_ground_at_zero(heights: np.ndarray, height_scale: float) -> bool:
    return bool((np.abs(heights) < _ZERO_TOLERANCE * height_scale).mean() > _MIN_ZERO_FRACTION)


@dataclass
class Surface:
    """Heights on an image's grid. ``read`` returns a new array with NaN at nodata."""

    read: WindowReader
    shape: tuple[int, ...]
    ground_window: int
    height_scale: float

    @cached_property
    def samples(self) -> np.ndarray:
        return sample_grid(self.read, self.shape)

    @cached_property
    def valid_samples(self) -> np.ndarray:
        """The valid samples, or else the first valid block. Empty only if every pixel is nodata."""
        heights = self.samples[~np.isnan(self.samples)]
        for window in iterate_blocks(self.shape):
            if heights.size:
                break
            heights = (block := self.read(window))[~np.isnan(block)]
        return heights

    @cached_property
    def _ground(self) -> GroundSurface:
        return GroundSurface(self.read, self.shape, self.ground_window, self.height_scale)

    def read_filtered(self, window: Window) -> np.ndarray:
        """Return the heights above the estimated ground."""
        heights = self.read(window)
        heights -= self._ground.read(window)
        return heights

    def is_placeholder(self) -> bool:
        """Whether the surface is all nodata, or constant over more pixels than real terrain is."""
        samples = self.valid_samples
        if not samples.size:
            return True
        if np.ptp(samples) > 0 or prod(self.shape) < _MIN_PLACEHOLDER_PIXELS:
            return False
        # The samples may have missed a small object.
        blocks = map(self.read, iterate_blocks(self.shape))
        return all(((block == samples[0]) | np.isnan(block)).all() for block in blocks)

    def detect_kind(self) -> str | None:
        """Return one of ``HEIGHT_KINDS``, or None if this could be a field, a roof or a canopy.

        Height above ground reaches zero unless the scene is all roof or all forest. Unlike a roof,
        terrain is wider than ``ground_window``, and unlike a canopy it has smooth, bare areas.
        """
        if not self.valid_samples.size:
            return "above_ground"
        heights = self.valid_samples / self.height_scale
        low, quartile, median = np.percentile(heights, [1, 25, 50])
        if low > _MAX_ROOF_HEIGHT or median < -_MIN_OBJECT_HEIGHT:
            return "absolute"
        if has_ground_at_zero(heights, 1):
            # Land rises gradually from sea level, whereas a wide roof has walls.
            is_gradual = (
                (heights > _ZERO_TOLERANCE) & (heights < _MIN_OBJECT_HEIGHT)
            ).mean() > 0.02
            is_coast = (
                quartile > _MIN_OBJECT_HEIGHT and is_gradual and self._has_terrain(1.5, 0.25, 0.02)
            )
            return "absolute" if is_coast else "above_ground"
        if quartile < _MIN_OBJECT_HEIGHT:
            return "above_ground"
        if self._has_terrain(1.5, 0.06, 0) or self._has_terrain(0.9, 0.16, 0.02):
            return "absolute"
        return None

    def may_be_terrain(self) -> bool:
        """Whether the scene is wider than most roofs, and is neither level nor all canopy."""
        return bool(np.ptp(self.valid_samples) > 0) and self._has_terrain(0.9, 0.05, 0)

    def _has_terrain(
        self, min_width: float, min_bare_fraction: float, min_object_fraction: float
    ) -> bool:
        """Whether the scene is wide enough, and has bare ground above zero with objects on it."""
        if max(self.shape) < min_width * self.ground_window:
            return False
        heights = sample_grid(self.read_filtered, self.shape) / self.height_scale
        is_bare = np.abs(heights) < _BARE_GROUND_TOLERANCE
        is_bare &= self.samples > _MIN_OBJECT_HEIGHT * self.height_scale
        valid_count = (~np.isnan(heights)).sum()
        return bool(
            is_bare.sum() > min_bare_fraction * valid_count
            and (heights > _MIN_OBJECT_HEIGHT).sum() >= min_object_fraction * valid_count
        )

    def has_zero_fill(self, nonzero: "Surface", is_float: bool) -> bool:
        """Whether zeros are padding around elevations, as gdalwarp writes, and not the ground.

        Args:
            nonzero: This surface with NaN in place of zeros.
        """
        is_zero = self.valid_samples == 0
        if is_zero.all():
            return False
        low, high = np.percentile(np.abs(self.valid_samples[~is_zero]), [2, 98])
        if is_float and low > max(100, _MAX_ROOF_HEIGHT * self.height_scale / 2):
            # Sparse objects in centimetres are as high, but have a wider relative range.
            return bool(is_zero.mean() < 0.6 or low > 0.6 * high)
        return bool(
            0 < is_zero.mean() < 0.6
            and low > _MIN_OBJECT_HEIGHT * self.height_scale
            and nonzero._has_terrain(0.9, 0.1, 0.02)
            and nonzero._is_wider_than_buildings()
        )

    def _is_wider_than_buildings(self) -> bool:
        """Whether valid pixels nearly fill a square of ``ground_window`` pixels."""
        stride = max(self.ground_window // 16, 1)
        valid_mask = np.zeros([-(-n // stride) for n in self.shape], np.float32)
        for window in iterate_blocks(self.shape, *(-(-n // stride) * stride for n in (512, 4096))):
            block = ~np.isnan(self.read(window)[::stride, ::stride])
            top, left = window.row_off // stride, window.col_off // stride
            valid_mask[top : top + block.shape[0], left : left + block.shape[1]] = block
        return bool(ndimage.uniform_filter(valid_mask, 16, mode="constant").max() > 0.95)
