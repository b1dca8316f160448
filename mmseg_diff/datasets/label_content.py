"""Tests on a raster's pixels, for benchmark files whose names do not identify their content."""

from pathlib import Path

import numpy as np

from mmseg_diff.geo.labels.raster_file import LabelFile
from mmseg_diff.geo.labels.rasters import RasterLabels
from mmseg_diff.geo.legend import IGNORE, UNKNOWN, Legend, pack_colours
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.windows import get_full_window, get_sample_windows, iterate_blocks

_MINIMUM_CLASS_FRACTION = 0.9


def is_label_raster(path: Path, legend: Legend) -> bool:
    """Whether nearly all sampled pixels, apart from ignored ones, decode to a class."""
    with open_raster(path) as raster:
        if raster.count > 4 or raster.dtypes[0] != "uint8":
            return False
        labels = RasterLabels(path, raster, legend, same_grid=True)
        classes = np.concatenate(
            [labels.read(window).ravel() for window in get_sample_windows(raster.shape)]
        )
    classes = classes[classes != IGNORE]
    return classes.size > 0 and bool(np.mean(classes != UNKNOWN) >= _MINIMUM_CLASS_FRACTION)


def has_exact_colours(path: Path, legend: Legend) -> bool:
    """Whether the raster is RGB, and every pixel is exactly one of the legend's colours."""
    file = LabelFile(path)
    colours = pack_colours(np.array(list(legend.colour_index), np.uint8).T)
    with file.raster as raster:
        return raster.count >= 3 and all(
            np.isin(pack_colours(file.read(window)), colours).all()
            for window in iterate_blocks(raster.shape)
        )


def read_mask_maximum(path: Path) -> int:
    """Return the maximum grey level of a binary mask. A set 1-bit pixel counts as 255."""
    file = LabelFile(path)
    with file.raster as raster:
        codes = file.read(get_full_window(raster.shape))[:3]
        if file.table is not None:
            return int(file.table[np.unique(codes), :3].max())
        is_one_bit = raster.tags(1, "IMAGE_STRUCTURE").get("NBITS") == "1"
        return int(np.nan_to_num(codes).max()) * (255 if is_one_bit else 1)
