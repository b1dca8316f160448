"""Detection of label rasters that hold no class codes: masks, instance IDs and one-hot bands."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rasterio.windows import Window
from scipy import ndimage

from mmseg_diff.errors import InputError
from mmseg_diff.geo.labels.raster_file import LabelFile, find_one_hot_nodata
from mmseg_diff.geo.legend import is_fill_value
from mmseg_diff.geo.raster.io import open_raster, read_bands
from mmseg_diff.geo.raster.windows import iterate_blocks
from mmseg_diff.geo.survey.label_counts import LabelCounts
from mmseg_diff.geo.survey.sampling import sample_evenly_spaced_items
from mmseg_diff.limits import MAX_CLASSES

_SAMPLE_BLOCK_COUNT = 32
_MIN_INSTANCE_COUNT, _MIN_CERTAIN_INSTANCE_COUNT = 10, 24

logger = logging.getLogger(__name__)


class BinaryEncoding(NamedTuple):
    """Labels whose background is 0 and whose foreground is ``maximum``, or reaches ``threshold``.

    ``description`` completes the sentence "The labels ...".
    """

    maximum: int
    threshold: float | None
    fill_values: list[int]
    description: str


def detect_binary_encoding(counts: LabelCounts) -> BinaryEncoding | None:
    if counts.colours:
        return None
    # IDs of tiny objects resemble the levels of a soft mask, but are consecutive.
    instance_encoding = _detect_instance_ids(counts)
    if instance_encoding and sum(v + 1 in counts.values for v in counts.values) > 0.8 * len(
        counts.values
    ):
        return instance_encoding
    for maximum in (1, 100, 255, 1000, 10_000, 65_535):
        fill_values = [
            value
            for value in counts.levels
            if not 0 <= value <= maximum and (is_fill_value(value) or value in counts.nodata)
        ]
        levels = Counter({v: n for v, n in counts.levels.items() if v not in fill_values})
        fill_values = sorted(v for v in fill_values if v % 1 == 0 and abs(v) < 2**32)
        is_two_level = maximum in (255, 65_535) and set(levels) == {0, maximum}
        if is_two_level and not counts.is_lossy:
            return BinaryEncoding(maximum, None, fill_values, f"contain 0 and {maximum}")
        if len(levels) > 1 and _is_soft_mask(counts, levels, maximum):
            description = f"are soft masks from 0 to {maximum}"
            return BinaryEncoding(maximum, maximum / 2, fill_values, description)
    if set(counts.values) == {0, 255}:  # Only edge pixels of grey RGB files have other levels.
        return BinaryEncoding(255, 127.5, [], "contain 0 and 255")
    return instance_encoding


def _is_soft_mask(counts: LabelCounts, levels: Counter, maximum: int) -> bool:
    """Intermediate levels of a soft mask lie on gradients, whereas class codes fill regions."""
    lowest, highest = min(levels) / maximum, max(levels) / maximum
    overshoot = 0.25 if counts.has_fractions else 0  # of cubic resampling
    if not -overshoot <= lowest < 0.5 < highest <= 1 + overshoot:
        return False
    middle_levels = [level for level in levels if 0.125 < level / maximum < 0.875]
    middle_count = sum(levels[level] for level in middle_levels)
    is_gradient = sum(counts.uniform_levels[level] for level in middle_levels) <= middle_count / 2
    if maximum == 1:
        return counts.has_fractions and (is_gradient or not 2 < len(levels) <= 16)
    return (
        is_gradient
        and middle_count < 0.45 * levels.total()
        and (highest >= 0.875 or len(middle_levels) >= 32)
        and (len(middle_levels) >= 2 or (counts.is_lossy and maximum == 255))
    )


def _detect_instance_ids(counts: LabelCounts) -> BinaryEncoding | None:
    """Detect many values on a background of 0, of which each is one connected region.

    Classes can look so in small tiles. Unlike IDs, they recur and are not numbered in each tile.
    """
    values = counts.values
    fill_values = [
        value
        for value in values
        if value and (value in counts.nodata or (is_fill_value(value) and value - 1 not in values))
    ] + [-1] * (-1 in values)
    id_count = len(values.keys() - {0, *fill_values})
    minimum_background = 0.25 * values.total() if id_count <= MAX_CLASSES else 1
    if id_count < _MIN_INSTANCE_COUNT or counts.has_fractions or values[0] < minimum_background:
        return None
    is_connected: list[bool] = []
    is_numbered_from_one: list[bool] = []
    sampled_ids: set[int] = set()
    largest_ids: set[int] = set()
    for codes in islice(_iterate_object_blocks(counts.paths, fill_values), _SAMPLE_BLOCK_COUNT):
        ids, dense_ids = np.unique(np.pad(codes, 1), return_inverse=True)
        is_connected += [
            ndimage.label(dense_ids[box] == dense_id, np.ones((3, 3)))[1] == 1
            for dense_id, box in enumerate(ndimage.find_objects(dense_ids)[:500], 1)
        ]
        is_numbered_from_one.append(ids[-1] <= 1.25 * (len(ids) - 1))
        largest_ids.add(int(ids[-1]))
        sampled_ids.update(ids[1:501].tolist())
    if not is_connected or np.mean(is_connected) < 0.85:
        return None
    if len(is_connected) > 2 * len(sampled_ids) and np.mean(is_numbered_from_one) < 0.8:
        return None
    is_counted_per_tile = len(largest_ids) > 1 and np.mean(is_numbered_from_one) >= 0.8
    if id_count < _MIN_CERTAIN_INSTANCE_COUNT and not is_counted_per_tile:
        logger.warning(
            "The labels' %d values are read as classes, although each is one region. If they are "
            "instance IDs, set threshold=0.5 and two classes in the config's legend.",
            id_count,
        )
        return None
    fill_values = sorted({value for value in fill_values if abs(value) < 2**32})
    return BinaryEncoding(1, 0.5, fill_values, f"have {id_count:,} values that are instance IDs")


def _iterate_object_blocks(paths: Sequence[Path], fill_values: list[int]) -> Iterator[np.ndarray]:
    """Yield the sampled blocks that have a positive value, with 0 for all other values."""
    for path, window in _iterate_sample_blocks(paths, minimum_band_count=1):
        try:
            codes = LabelFile(path).read(window)[0]
        except InputError:  # The audit reports it.
            continue
        codes = np.where((codes > 0) & ~np.isin(codes, fill_values), codes, 0)
        if codes.any():
            yield codes


def _iterate_sample_blocks(
    paths: Sequence[Path], minimum_band_count: int
) -> Iterator[tuple[Path, Window]]:
    paths = sample_evenly_spaced_items(paths, 4 * _SAMPLE_BLOCK_COUNT)
    for path in paths:
        try:
            with open_raster(path) as raster:
                size = 1024 if raster.count <= 16 else 256
                windows = list(iterate_blocks(raster.shape, size, size))
                if raster.count < minimum_band_count:
                    continue
        except InputError:
            continue
        window_count = 4 * _SAMPLE_BLOCK_COUNT // len(paths)
        yield from ((path, w) for w in sample_evenly_spaced_items(windows, window_count))


class OneHotEncoding(NamedTuple):
    band_count: int
    unset_fraction: float


def detect_one_hot_encoding(paths: Sequence[Path]) -> OneHotEncoding | None:
    """Detect files with one mask band per class, in which the masks rarely overlap."""
    set_band_histogram, band_count = np.zeros(3, int), 0
    for path, window in _iterate_sample_blocks(paths, minimum_band_count=2):
        try:
            with open_raster(path) as raster:
                bands = read_bands(raster, window=window)
                is_nodata = find_one_hot_nodata(bands, raster.nodata)
                has_alpha = raster.count == 2 and raster.colorinterp[1].name == "alpha"
        except InputError:
            continue
        bands[is_nodata] = 0
        maximum, band_count = bands.max(), len(bands)
        if maximum == 0 and is_nodata.any():
            continue
        # Three bands of 0 and 255 are colours.
        is_byte_mask = maximum == 255 and band_count != 3 and np.isin(bands, (0, 255)).all()
        if has_alpha or bands.min() < 0 or not (maximum <= 1 or is_byte_mask):
            return None
        set_band_counts = (bands > (127 if is_byte_mask else 0.5)).sum(0)[~is_nodata.all(0)]
        set_band_histogram += np.bincount(set_band_counts.clip(max=2), minlength=3)
        if is_byte_mask and band_count == 4 and (bands[3] >= bands[:3]).all() and bands[:3].any():
            return None  # They are opaque colours.
    unset_count, single_count, overlap_count = set_band_histogram.tolist()
    if overlap_count >= single_count:
        return None
    return OneHotEncoding(band_count, unset_count / set_band_histogram.sum())
