"""Optical bands, in a model's order and units, with NaN where the file has no data."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.band_order import (
    RGB_NAMES,
    UNNAMED,
    format_band_names,
    match_band_names,
    read_band_names,
)
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.raster.fill import FillRegion, find_fill_regions
from mmseg_diff.geo.raster.io import (
    has_lossy_compression,
    open_raster,
    read_bands,
    read_colour_table,
    sample_band,
)
from mmseg_diff.geo.raster.windows import (
    get_full_window,
    get_sample_windows,
    iterate_scattered_blocks,
    shift_window,
)
from mmseg_diff.geo.value_range import compute_expected_magnitude, is_in_model_units

_OPAQUE_VALUES = (1, 100, 255, 4095, 32767, 65535, 2**31 - 1, 2**32 - 1)
_MAX_SAMPLE_VALUES = 1 << 22


class ImageReader:
    """Reads windows of an image.

    GDAL tags any fourth band as alpha, including infrared, so the tag does not imply a mask.

    Args:
        bands: The model's bands, or only their count. None reads all, in file order.
        indexes: The band numbers that the user chose, which are read in this order.
        region: The only part that will be read, to which the checks of the values are limited.

    Attributes:
        indexes: The file's band number, from 1, of each band that is read.
        alpha_index: The number of the band that is a mask, if there is one.
        notes: What was assumed about the bands, for the user.
    """

    def __init__(
        self,
        path: str | Path,
        bands: Bands | int | None = None,
        indexes: Sequence[int] | None = None,
        region: Window | None = None,
    ) -> None:
        self.raster = raster = open_raster(path)
        self._region = region or get_full_window(raster.shape)
        self._bands = bands if isinstance(bands, Bands) else None
        self.notes: list[str] = []
        self._colour_table = read_colour_table(raster)
        if indexes:
            self._select_bands(path, indexes)
        else:
            self._detect_bands(path, bands.optical if isinstance(bands, Bands) else bands)
        self._mask_indexes = self._list_mask_indexes()
        nodata_values = raster.nodatavals
        self._nodata_values = [nodata_values[index - 1] for index in self.indexes]

    def _select_bands(self, path: str | Path, indexes: Sequence[int]) -> None:
        if self._colour_table is not None:
            raise FileError(path, "has a colour table and no bands to choose. Omit --bands.")
        if max(indexes) > (count := self.raster.count):
            reason = f"has no band {max(indexes)}. Give --bands numbers from 1 to {count}."
            raise FileError(path, reason)
        self.indexes, self.count = list(indexes), len(indexes)
        alpha_index = self._find_alpha_band(None)
        self.alpha_index = None if alpha_index in indexes else alpha_index

    def _detect_bands(self, path: str | Path, count: int | None) -> None:
        raster, excluded = self.raster, (self._bands and self._bands.excluded) or ()
        self.alpha_index = self._find_alpha_band(count and count + len(excluded))
        self.indexes = [index for index in raster.indexes if index != self.alpha_index]
        if self._colour_table is not None:
            self.indexes = [1]
        elif len(self.indexes) != count:
            self.indexes = [index for index in self.indexes if index not in excluded]
        self.count = len(self.indexes) if self._colour_table is None else 3
        if count is not None and count != self.count:
            stored_count = max(self.count, raster.count - self.has_alpha)
            numbers = " ".join(str(min(index + 1, stored_count)) for index in range(min(count, 8)))
            raise FileError(
                path,
                f"has {stored_count} band{'s' * (stored_count != 1)}"
                f"{' and an alpha mask' * self.has_alpha}, but the model expects {count}. Choose "
                f"the model's bands, as in predict --bands {numbers}{' ...' * (count > 8)} or with "
                "gdal_translate -b, or train on images like this one.",
            )
        if self._bands and self._colour_table is None:
            self._order_bands(self._bands)

    @property
    def has_alpha(self) -> bool:
        return self.alpha_index is not None

    def _find_alpha_band(self, count: int | None) -> int | None:
        tags = self.raster.colorinterp
        if len(tags) == 1 or ColorInterp.alpha not in tags:
            return None
        index = len(tags) - tags[::-1].index(ColorInterp.alpha)
        values = sample_band(self.raster, index)
        self._is_opaque = bool(values.all())
        for window in iterate_scattered_blocks(self.raster.shape):
            if (values > 0).any():
                break
            values = read_bands(self.raster, index, window=window)
        values = values[values > 0]
        is_expected_band = count == len(tags) and self._colour_table is None
        if not values.size:  # Infrared may be empty or largely saturated.
            return None if is_expected_band else index
        opaque_fraction = (values == values.max()).mean() * (values.max().item() in _OPAQUE_VALUES)
        return index if opaque_fraction > (0.99 if is_expected_band else 0.8) else None

    def _order_bands(self, bands: Bands) -> None:
        expected_names = bands.names
        if expected_names is None:
            # Multispectral products of more than 8 bits often start with blue.
            if self.count < 3 or (self.count > 3 and bands.dtype != "uint8"):
                return
            expected_names = (*RGB_NAMES, *[UNNAMED] * (self.count - 3))
        sources = read_band_names(self.raster, self.indexes)
        for names in sources:
            if (order := match_band_names(names, expected_names)) is None:
                continue
            self.indexes = [self.indexes[position] for position in order]
            if bands.names is None and order != sorted(order):
                self.notes.append(
                    f"The image's bands are {format_band_names(names)}, and are reordered because "
                    "the model names no bands and so is taken to read red, green, blue. If it was "
                    f"trained on the image's order, set bands.names to {list(names)} in the "
                    "model file, as docs/files/images.md shows."
                )
            return
        if bands.names and sources and sources[0] != RGB_NAMES and {*sources[0]} & {*RGB_NAMES}:
            self.notes.append(
                f"The image's bands are {format_band_names(sources[0])}, but the model's are "
                f"{format_band_names(bands.names)}. They are read in file order."
            )

    def _list_mask_indexes(self) -> list[int]:
        """Return the bands whose mask is stored, and not derived from alpha or nodata."""
        flags = self.raster.mask_flag_enums
        if MaskFlags.per_dataset in flags[self.indexes[0] - 1]:
            return [] if MaskFlags.alpha in flags[self.indexes[0] - 1] else self.indexes[:1]
        return [index for index in self.indexes if not flags[index - 1]]

    @cached_property
    def declared_scaling(self) -> np.ndarray | None:
        """The file's scales and offsets, with shape (2, bands), unless they change nothing."""
        scaling = np.array([self.raster.scales, self.raster.offsets])
        scaling = scaling[:, np.subtract(self.indexes, 1)]
        return None if (scaling.T == (1, 0)).all() or self._colour_table is not None else scaling

    @cached_property
    def scaling(self) -> np.ndarray | None:
        """The scaling in use. Tags get lost or added, so the values decide if one choice fails."""
        bands, declared = self._bands, self.declared_scaling
        if bands is None:
            return declared
        if declared is not None:
            choices = [declared, None] if bands.applies_scaling else [None, declared]
        elif bands.default_scaling and "int" in self._get_dtype(None):
            choices = [None, np.array(bands.default_scaling)[:, None]]
        else:
            return None
        sample = self._sample_unscaled_pixels(4)
        for scaling in choices:
            pixels = _apply_scaling(sample.copy(), scaling)
            if is_in_model_units(pixels, self._get_dtype(scaling), bands):
                return scaling
        return choices[0]

    def _get_dtype(self, scaling: np.ndarray | None) -> str:
        dtype = self.raster.dtypes[self.indexes[0] - 1]
        return "float32" if scaling is not None or dtype.startswith("complex") else dtype

    @property
    def dtype(self) -> str:
        """The type of the values after scaling."""
        return self._get_dtype(self.scaling)

    @cached_property
    def fill_regions(self) -> list[FillRegion]:
        """The undeclared fill. A file that marks its own valid pixels has none."""
        is_lossy = has_lossy_compression(self.raster)
        nodata = self._nodata_values[0] if self._colour_table is None else None
        if (
            self._mask_indexes
            or (self.has_alpha and not self._is_opaque)
            or (self.count == 1 and nodata is not None and not is_lossy)
        ):
            return []
        return find_fill_regions(
            lambda window: self._decode(read_bands(self.raster, self.indexes, window=window)),
            self.raster.shape,
            is_lossy,
            nodata,
            self._region,
        )

    def read(self, window: Window, out: np.ndarray | None = None) -> np.ndarray:
        """Float32 pixels of shape (bands, height, width), written to ``out`` if it is given."""
        return _apply_scaling(self._read_unscaled(window, out), self.scaling)

    def _read_unscaled(self, window: Window, out: np.ndarray | None = None) -> np.ndarray:
        stored = read_bands(self.raster, self.indexes, window=window)
        if out is None:
            out = np.empty((self.count, *stored.shape[1:]), np.float32)
        nodata_mask = self._compute_nodata_mask(stored, window)
        with np.errstate(over="ignore"):  # The nodata value of float64 may be -1.8e308.
            out[:] = self._decode(stored)
        if nodata_mask is not None and nodata_mask.any():
            np.copyto(out, np.nan, where=nodata_mask)
        return out

    def _decode(self, stored: np.ndarray) -> np.ndarray:
        if self._colour_table is not None:
            return np.moveaxis(self._colour_table[stored[0], :3], -1, 0)
        return np.abs(stored) if stored.dtype.kind == "c" else stored

    def _compute_nodata_mask(self, stored: np.ndarray, window: Window) -> np.ndarray | None:
        masks = [region.read_mask(window) for region in self.fill_regions]
        masks += [self.raster.read_masks(index, window=window) == 0 for index in self._mask_indexes]
        if self.has_alpha:
            masks.append(~(read_bands(self.raster, self.alpha_index, window=window) > 0))
        if self._colour_table is not None:
            masks.append(self._colour_table[stored[0], 3] == 0)
        if not self._mask_indexes and set(self._nodata_values) in ({0}, {255}):
            # Valid pixels can have these values in some bands.
            masks.append((stored == self._nodata_values[0]).all(0))
        if (is_missing := self._find_missing_values(stored)) is not None:
            masks.append(is_missing.any(0))
        return np.logical_or.reduce(masks) if masks else None

    def _find_missing_values(self, stored: np.ndarray) -> np.ndarray | None:
        """Return where each band has a value that cannot be a measurement."""
        is_missing = None
        if stored.dtype.kind != "u":  # Common fill values are nodata even if undeclared.
            is_missing = (stored == -9999) | (stored == -32768) | ~(np.abs(stored) < 1e30)
        if self._mask_indexes or set(self._nodata_values) in ({None}, {0}, {255}):
            return is_missing
        is_nodata = np.stack(
            [band == nodata for band, nodata in zip(stored, self._nodata_values, strict=True)]
        )
        return is_nodata if is_missing is None else is_missing | is_nodata

    def list_empty_bands(self) -> list[int]:
        """Return the numbers of the bands that are all nodata, unless every band is."""
        has_data = np.zeros(len(self.indexes), bool)
        for window in self._iterate_blocks():
            stored = read_bands(self.raster, self.indexes, window=window)
            if (is_missing := self._find_missing_values(stored)) is None:
                return []
            has_data |= ~is_missing.all((1, 2))
            if has_data.all():
                break
        return np.array(self.indexes)[~has_data].tolist() if has_data.any() else []

    def _iterate_blocks(self) -> Iterator[Window]:
        shape, size = (self._region.height, self._region.width), 512 if self.count <= 32 else 128
        return (
            shift_window(block, self._region) for block in iterate_scattered_blocks(shape, size)
        )

    def sample_pixels(self, windows_per_side: int = 4) -> np.ndarray:
        """Return valid pixels with shape (bands, n), where n is 0 only if the image has none."""
        return _apply_scaling(self._sample_unscaled_pixels(windows_per_side), self.scaling)

    def _sample_unscaled_pixels(self, windows_per_side: int) -> np.ndarray:
        def read_valid_pixels(window: Window, max_count: int) -> np.ndarray:
            pixels = self._read_unscaled(window).reshape(self.count, -1)
            positions = np.flatnonzero(~np.isnan(pixels[0]))
            return pixels[:, positions[:: -(-len(positions) // max_count) or 1]]

        windows = get_sample_windows((self._region.height, self._region.width), windows_per_side)
        windows = [shift_window(window, self._region) for window in windows]
        max_count = _MAX_SAMPLE_VALUES // self.count // len(windows)
        samples = [read_valid_pixels(window, max_count) for window in windows]
        if sum(sample.size > 0 for sample in samples) < len(windows) / 4 and len(windows) > 1:
            samples = []  # A thin survey passes between the windows.
            for window in self._iterate_blocks():
                if (sample := read_valid_pixels(window, 4096)).size:
                    samples.append(sample)
                if len(samples) == len(windows):
                    break
        return np.hstack([np.empty((self.count, 0), np.float32), *samples])

    def check_range(self, bands: Bands) -> None:
        """Raise a FileError if a band is empty, or the values are not in the units of ``bands``."""
        if self.dtype == bands.dtype == "uint8":
            return
        pixels = self.sample_pixels()
        if not pixels.size and (empty_bands := self.list_empty_bands()):
            raise FileError(
                self.raster.name,
                f"has only nodata in the bands {empty_bands}, which the model reads. Use an image "
                "that has them, or train with them in bands.excluded.",
            )
        if not is_in_model_units(pixels, self.dtype, bands):
            low, high = np.percentile(pixels, [1, 99])
            raise FileError(
                self.raster.name,
                f"holds {self.dtype} values from about {low:.4g} to {high:.4g}, but the model "
                f"expects {bands.dtype} values around {np.mean(bands.mean):.4g}, of magnitude up "
                f"to about {compute_expected_magnitude(bands):.4g}. Rescale it with "
                "gdal_translate -scale, or train on images like this one.",
            )


def _apply_scaling(pixels: np.ndarray, scaling: np.ndarray | None) -> np.ndarray:
    """Convert ``pixels``, whose first axis is the band, in place."""
    if scaling is not None:
        scales, offsets = scaling.reshape(2, -1, *[1] * (pixels.ndim - 1))
        pixels *= scales
        pixels += offsets
    return pixels
