"""The codes that a label raster stores, before a legend decodes them."""

from pathlib import Path
from typing import Any

import numpy as np
from rasterio.enums import ColorInterp, Compression, MaskFlags
from rasterio.errors import RasterioIOError
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.legend import pack_colours, unpack_colours
from mmseg_diff.geo.raster.io import open_raster, read_bands, read_colour_table


class LabelFile:
    """The codes in a label raster: (1, H, W) values, or (3 or 4, H, W) RGB or RGBA colours.

    Args:
        one_hot_start: As in :class:`Legend`. It has no effect on a raster with one band.

    Attributes:
        nodata: The declared nodata value, after the scale and offset.
    """

    def __init__(
        self, path: str | Path, one_hot_start: int | None = None, image: DatasetReader | None = None
    ) -> None:
        self.raster = raster = open_raster(path, image)
        self._one_hot_start = one_hot_start if raster.count > 1 else None
        is_one_hot = self._one_hot_start is not None
        self.is_colour = raster.count > 2 and not is_one_hot
        if self.is_colour and (raster.count > 4 or raster.dtypes[0] != "uint8"):
            raise FileError(
                path,
                f"has {raster.count} {raster.dtypes[0]} bands that are not one-hot. Save labels "
                "as one band of class values, as one mask band per class, or as 8-bit colours.",
            )
        self.table = None if is_one_hot else read_colour_table(raster)
        self.is_lossy = raster.driver == "JPEG" or raster.compression == Compression.jpeg
        self._scale, self._offset = raster.scales[0], raster.offsets[0]
        if self.is_colour or self.table is not None:
            self._scale, self._offset = 1, 0
        self.nodata = (
            None
            if is_one_hot or raster.nodata is None
            else self._apply_scale(np.array(raster.nodata)).item()
        )
        mask_flags = raster.mask_flag_enums[0]
        self._has_mask_band = mask_flags == [MaskFlags.per_dataset]
        is_pair = raster.count == 2 and not is_one_hot
        self._has_grey_alpha = is_pair and raster.colorinterp[1] == ColorInterp.alpha
        self.has_unused_band = is_pair and not self._has_grey_alpha

    def _apply_scale(self, values: np.ndarray) -> np.ndarray:
        if (self._scale, self._offset) == (1, 0):
            return values
        # Rounding makes 30 * 0.1 the integer 3, even if the scale was stored as float32.
        return np.round(values.astype(float) * self._scale + self._offset, 4)

    def read(self, window: Window) -> np.ndarray:
        if self._one_hot_start is None:
            return self._apply_scale(
                read_bands(self.raster, None if self.is_colour else [1], window=window)
            )
        codes = np.full((1, window.height, window.width), self._one_hot_start - 1, np.float32)
        maximum = np.zeros_like(codes)
        is_nodata = np.ones(codes.shape, bool)
        for code, index in enumerate(self.raster.indexes, self._one_hot_start):
            band = read_bands(self.raster, [index], window=window)
            is_valid = ~find_one_hot_nodata(band, self.raster.nodata)
            is_highest = is_valid & (band > 0) & (band >= maximum)
            codes[is_highest], maximum[is_highest] = code, band[is_highest]
            is_nodata &= ~is_valid
        codes[is_nodata] = np.nan
        return codes

    def read_mask(self, window: Window, codes: np.ndarray) -> np.ndarray | None:
        """Return where a mask or alpha band hides ``codes``, or None if there is no such band."""
        if self._has_mask_band:
            try:
                return self.raster.read_masks(1, window=window) == 0
            except RasterioIOError as error:
                raise FileError(self.raster.name, "has a damaged mask. Export it again.") from error
        if self._has_grey_alpha:
            return read_bands(self.raster, 2, window=window) == 0
        return codes[3] == 0 if len(codes) == 4 else None


def find_one_hot_nodata(bands: np.ndarray, nodata: float | None) -> np.ndarray:
    """A nodata value of 0 or 1 is disregarded, since those values encode the classes."""
    return np.isnan(bands) | (bands == (np.nan if nodata in (None, 0, 1) else nodata))


def count_codes(codes: np.ndarray) -> dict[Any, int]:
    """Count (1, n) values as numbers, or (3 or 4, n) colours as tuples."""
    keys = codes[0] if len(codes) == 1 else pack_colours(codes)
    if not keys.size:
        return {}
    # Labels have long runs of one code, and sorting the runs is much faster than the pixels.
    starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
    unique_keys, inverse = np.unique(keys[starts], return_inverse=True)
    counts = np.bincount(inverse, np.diff(starts, append=keys.size)).astype(int).tolist()
    if len(codes) > 1:
        return dict(zip(map(tuple, unpack_colours(unique_keys).tolist()), counts, strict=True))
    values = [int(key) if key % 1 == 0 else key for key in unique_keys.tolist()]
    return dict(zip(values, counts, strict=True))
