"""Label rasters, in any class encoding, read as class indices on the image's grid."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.enums import Resampling
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.polygon_grid import LabelledArea
from mmseg_diff.geo.labels.raster_file import LabelFile, count_codes
from mmseg_diff.geo.legend import IGNORE, UNKNOWN, Legend
from mmseg_diff.geo.raster.align import Alignment, NoOverlapError
from mmseg_diff.geo.raster.georeference import is_georeferenced
from mmseg_diff.geo.raster.io import format_size
from mmseg_diff.geo.raster.windows import iterate_blocks

_MIN_COVERAGE = 0.95


class RasterLabels:
    """Reads windows of class indices, with ``UNKNOWN`` for codes outside the legend.

    Args:
        is_shared: The file serves many images, so it need not cover this one.
        by_value: Disregard a colour table, in which two classes may have one colour.
    """

    def __init__(
        self,
        path: str | Path,
        image: DatasetReader,
        legend: Legend,
        same_grid: bool,
        is_shared: bool = False,
        area: LabelledArea | None = None,
        by_value: bool = False,
    ) -> None:
        self._file, self._legend = LabelFile(path, legend.one_hot_start, image), legend
        self._image_name, self._image_shape, self._area = image.name, image.shape, area
        self._colour_table = None if by_value else self._select_colour_table()
        raster = self._file.raster
        if is_shared:
            self._alignment = _align_shared_raster(raster, image)
            return
        self._alignment = Alignment(raster, image, same_grid)
        is_cropped = raster.res == image.res and any(np.less(raster.shape, image.shape))
        if area is None and (is_cropped or self._alignment.coverage < _MIN_COVERAGE):
            raise FileError(
                path,
                f"({format_size(raster)}) covers only {self._alignment.coverage:.1%} of "
                f"{image.name} ({format_size(image)}). Export the labels on the image's grid.",
            )

    def _select_colour_table(self) -> np.ndarray | None:
        """Return each value's RGBA colour if a single band is decoded by colour, else None."""
        file, legend = self._file, self._legend
        if file.table is not None:
            # Editors reorder palettes, so decode by colour if at least half match the legend.
            colours = {tuple(colour) for colour in file.table[:, :3].tolist()}
            if legend.values is None or all(len(set(colour)) == 1 for colour in colours):
                return file.table
            class_colours = file.table[: len(legend.classes), :3].tolist()
            matches = [tuple(colour) in legend.palette for colour in class_colours if any(colour)]
            return file.table if matches and np.mean(matches) >= 0.5 else None
        is_one_bit = file.raster.tags(1, "IMAGE_STRUCTURE").get("NBITS") == "1"
        is_grey = file.raster.count <= 2 and file.raster.dtypes[0] == "uint8" and legend.values
        if is_grey and (file.is_lossy or (is_one_bit and 255 in (legend.values or ()))):
            ramp = np.minimum(np.arange(256) * (255 if is_one_bit else 1), 255)
            return np.stack([ramp, ramp, ramp, np.full(256, 255)], 1).astype(np.uint8)
        return None

    def _decode_colours(self, rgb: np.ndarray) -> np.ndarray:
        if self._legend.threshold is not None:
            return self._legend.decode_values(rgb[:3].max(0))
        return self._legend.decode_colours(rgb)

    def _decode(self, codes: np.ndarray, window: Window) -> np.ndarray:
        legend, nodata = self._legend, self._file.nodata
        if len(codes) > 1:
            classes = self._decode_colours(codes)
        elif self._colour_table is None:
            classes = legend.decode_values(codes[0])
        else:
            classes = self._decode_colours(self._colour_table.T).take(codes[0])
        if nodata is not None:
            is_class = (
                (nodata,) * 3 in legend.colour_index
                if len(codes) > 1
                else nodata in legend.value_index
            )
            if not is_class:
                classes[(codes[:3] == nodata).all(0)] = IGNORE
        if (is_masked := self._file.read_mask(window, codes)) is not None:
            classes[is_masked] = IGNORE if legend.masked_class is None else legend.masked_class
        return classes

    def _get_source_window(self, window: Window) -> Window | None:
        if self._alignment is None:
            return None
        return window if self._alignment.is_direct else self._alignment.get_source_window(window)

    def read(self, window: Window) -> np.ndarray:
        source_window = self._get_source_window(window)
        if self._alignment is None or source_window is None:
            return np.full((window.height, window.width), IGNORE, np.uint8)
        classes = self._decode(self._file.read(source_window), source_window)
        if not self._alignment.is_direct:
            classes = self._alignment.warp(
                classes, source_window, window, Resampling.nearest, IGNORE
            )
        if self._area:
            self._area.ignore_outside(classes, window)
        return classes

    def list_notes(self) -> list[str]:
        """Report a band that is not read, and parts of the image that are left unlabelled."""
        path = self._file.raster.name
        notes = self._area.list_notes() if self._area else []
        if self._file.has_unused_band:
            notes.append(f"{path}: band 2 is neither alpha nor one-hot, so only band 1 is read.")
        if self._alignment is None:
            notes.append(f"{self._image_name} is outside {path}, so it is unlabelled.")
        elif (coverage := self._alignment.coverage) < _MIN_COVERAGE:
            notes.append(
                f"{path} covers {coverage:.0%} of {self._image_name}. The rest is unlabelled."
            )
        return notes

    def count_unknown_codes(self) -> Counter[Any]:
        """Count the pixels, within the image, of each value or colour that is not in the legend."""
        counts: Counter[Any] = Counter()
        for block in iterate_blocks(self._image_shape):
            if (window := self._get_source_window(block)) is None:
                continue
            codes = self._file.read(window)
            codes = codes[:, self._decode(codes, window) == UNKNOWN]
            if len(codes) == 1 and self._colour_table is not None:
                codes = self._colour_table[codes[0]].T
            counts.update(count_codes(codes))
        return counts


def _align_shared_raster(raster: DatasetReader, image: DatasetReader) -> Alignment | None:
    """Return the alignment, or None if ``raster`` does not overlap ``image``."""
    if not (is_georeferenced(raster) and is_georeferenced(image)):
        raise FileError(
            raster.name,
            f"cannot label {image.name}, since one of them has no georeference. Georeference "
            "both, or give each image a label of the same name.",
        )
    try:
        return Alignment(raster, image)
    except NoOverlapError:
        return None
