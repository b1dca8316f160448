"""Reading a raster of heights on an image's grid."""

import re
from copy import copy
from pathlib import Path
from typing import Self

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.height.units import read_declared_unit
from mmseg_diff.geo.raster.align import Alignment
from mmseg_diff.geo.raster.io import open_raster, read_bands, sample_band

# Words in band descriptions, in order of preference.
_GENERIC_NAMES = ("elevation", "height", "z", "dem", "idw", "mean", "median")
SURFACE_NAMES = ("dsm", "ndsm", "surface", "chm", "max", "zmax", "maximum", *_GENERIC_NAMES)
TERRAIN_NAMES = ("dtm", "terrain", "ground", "min", "zmin", "minimum", *_GENERIC_NAMES)

_MIN_HEIGHT, _MAX_HEIGHT = -9000, 1e6  # -9999, -32768 and 3.4e38 are always nodata.
_NEGATIVE_SENTINELS = (-9999, -32767, -32768, -99999, -999999)
_INTEGER_SENTINELS = {"int16": 32767, "uint16": 65535}


class HeightRaster:
    """Reads a DSM or DTM on an image's grid, with NaN at nodata and outside its extent.

    Args:
        band_names: The words that identify the band of heights in a file with several bands.

    Attributes:
        unit: The declared unit in metres, or None.
        factor: Multiplies the heights, after the file's scale and offset.
        nodata: The stored value that is read as NaN.
    """

    def __init__(
        self, path: str | Path, image: DatasetReader, same_grid: bool, band_names: tuple[str, ...]
    ) -> None:
        self.raster = raster = open_raster(path, image)
        self.index, self._alpha_index = _select_bands(raster, band_names)
        self.alignment = Alignment(raster, image, same_grid, size_tolerance=2)
        self.unit, self.factor = read_declared_unit(raster, self.index), 1.0
        self.nodata = raster.nodatavals[self.index - 1]
        flags = raster.mask_flag_enums[self.index - 1]
        self._has_mask = not {MaskFlags.all_valid, MaskFlags.nodata, MaskFlags.alpha} & set(flags)
        self._scale, self._offset = raster.scales[self.index - 1], raster.offsets[self.index - 1]

    def replace_nodata(self, nodata: float | None) -> Self:
        """Return a reader of the same open file with another ``nodata``."""
        reader = copy(self)
        reader.nodata = nodata
        return reader

    def read(self, window: Window) -> np.ndarray:
        if self.alignment.is_direct:
            return self._read_direct(window)
        source_window = self.alignment.get_source_window(window)
        if source_window is None:
            return np.full((window.height, window.width), np.nan, np.float32)
        # Subsample a much finer raster while reading it, to bound memory use.
        stride = max(
            min(source_window.width // window.width, source_window.height // window.height) // 2, 1
        )
        values = self._read_source(
            source_window, (source_window.height // stride, source_window.width // stride)
        )
        return self.alignment.warp(values, source_window, window, Resampling.bilinear, np.nan)

    def _read_direct(self, window: Window) -> np.ndarray:
        """Read without warping. Pixels outside the raster replicate its last row or column."""
        (top, bottom), (left, right) = window.toranges()
        height, width = self.raster.shape
        if bottom <= height and right <= width:
            return self._read_source(window)
        rows, columns = np.arange(top, bottom), np.arange(left, right)
        rows, columns = rows.clip(max=height - 1), columns.clip(max=width - 1)
        clipped_window = Window.from_slices((rows[0], rows[-1] + 1), (columns[0], columns[-1] + 1))
        return self._read_source(clipped_window)[np.ix_(rows - rows[0], columns - columns[0])]

    def _read_source(self, window: Window, shape: tuple[int, int] | None = None) -> np.ndarray:
        options = {"window": window, "out_shape": shape}
        stored = read_bands(self.raster, self.index, **options)
        with np.errstate(over="ignore"):  # Infinity is masked as a sentinel.
            heights = stored.astype(np.float32, copy=False)
            for nodata in (self.nodata, _INTEGER_SENTINELS.get(stored.dtype.name)):
                if nodata is not None:
                    heights[stored == nodata] = np.nan
            if self._alpha_index:
                heights[~(read_bands(self.raster, self._alpha_index, **options) > 0)] = np.nan
            if self._has_mask:
                heights[self.raster.read_masks(self.index, **options) == 0] = np.nan
            if (self._scale * self.factor, self._offset) != (1, 0):
                heights[np.isin(heights, _NEGATIVE_SENTINELS)] = np.nan
                heights *= self._scale * self.factor
                heights += self._offset * self.factor
        return mask_sentinels(heights)


def _select_bands(raster: DatasetReader, band_names: tuple[str, ...]) -> tuple[int, int | None]:
    """Return the indices of the band of heights and of the alpha band."""
    if raster.count == 1:
        return 1, None
    words = [re.findall("[a-z]+", (text or "").lower()) for text in raster.descriptions]
    alpha_index = next(
        (
            index
            for index in raster.indexes[1:]
            if words[index - 1] in (["alpha"], ["mask"])
            # GDAL tags any fourth 8-bit band as alpha, but a description takes precedence.
            or (raster.colorinterp[index - 1] == ColorInterp.alpha and not words[index - 1])
            or (raster.colorinterp[index - 1] == ColorInterp.alpha and raster.count == 2)
        ),
        None,
    )
    indices = [index for index in raster.indexes if index != alpha_index]
    for name in band_names:
        if matches := [index for index in indices if name in words[index - 1]]:
            return min(matches, key=lambda index: len(words[index - 1])), alpha_index
    if len(indices) > 2:
        first, *others = (sample_band(raster, index) for index in indices[:3])
        if not all(np.array_equal(first, other, equal_nan=True) for other in others):
            raise FileError(
                raster.name,
                f"is a colour image, or has {len(indices)} bands of which none is described as "
                f"{band_names[0]}. Extract the band of heights with gdal_translate -b.",
            )
    return 1, alpha_index


def mask_sentinels(heights: np.ndarray) -> np.ndarray:
    """Replace nodata sentinel values with NaN."""
    if heights.min() > _MIN_HEIGHT and heights.max() < _MAX_HEIGHT:
        return heights
    return np.where((heights > _MIN_HEIGHT) & (heights < _MAX_HEIGHT), heights, np.float32(np.nan))
