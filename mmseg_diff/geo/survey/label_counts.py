"""Pixel counts of the codes in a data set's label rasters."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_diff.geo.labels.raster_file import LabelFile, count_codes
from mmseg_diff.geo.raster.windows import iterate_blocks
from mmseg_diff.geo.survey.sampling import map_readable_items

# These bound the counters for soft masks, instance IDs, and files that are not labels at all.
_FRACTION_STEPS = 256
_MAX_CODE_COUNT = 100_000


class LabelCounts:
    """Counts every pixel of every file, since a sample would miss rare classes.

    Attributes:
        values, colours: The candidate class codes. Grey colours count as values.
        levels: The values and grey colours of all pixels, including those on blurred edges.
        uniform_levels: The same, of pixels that equal their right and lower neighbours.
        table_colours: The palette colour of each value, if paletted files are read by index.
        masked_count: The number of pixels that a mask or alpha band hides.
    """

    def __init__(self, paths: Sequence[Path], one_hot_start: int | None = None) -> None:
        self.paths, self.one_hot_start = paths, one_hot_start
        self.values: Counter[Any] = Counter()
        self.colours: Counter[Any] = Counter()
        self.levels: Counter[Any] = Counter()
        self.uniform_levels: Counter[Any] = Counter()
        self.nodata: set[Any] = set()
        self.masked_count = 0
        self.is_lossy = self.has_fractions = False
        self._palette_entry_counts: Counter[tuple[int, Any]] = Counter()
        map_readable_items(self._count_file, paths)
        self._merge_palette_entries()

    def _count_file(self, path: Path) -> None:
        file = LabelFile(path, self.one_hot_start)
        self.is_lossy |= file.is_lossy
        if file.nodata is not None:
            self.nodata.add(file.nodata)
        with file.raster as raster:
            for window in iterate_blocks(raster.shape):
                codes = file.read(window)
                is_valid = ~np.isnan(codes[0])
                if (is_masked := file.read_mask(window, codes)) is not None:
                    self.masked_count += int(is_masked.sum())
                    is_valid &= ~is_masked
                self._count_block(file, codes[:3], is_valid)

    def _count_block(self, file: LabelFile, codes: np.ndarray, is_valid: np.ndarray) -> None:
        if codes.dtype.kind == "f":
            is_fraction = is_valid & (codes != np.round(codes)) & (codes != file.nodata)
            if is_fraction.any():
                self.has_fractions = True
                steps = np.round(codes.astype(float) * _FRACTION_STEPS)
                codes = np.where(is_fraction, steps / _FRACTION_STEPS, codes)
        # Antialiasing and compression create spurious codes, but not in uniform regions.
        is_uniform = is_valid.copy()
        is_uniform[:-1] &= (codes[:, :-1] == codes[:, 1:]).all(0)
        is_uniform[:, :-1] &= (codes[:, :, :-1] == codes[:, :, 1:]).all(0)
        is_uniform[-1] = is_uniform[:, -1] = False
        uniform_counts = _count_selected_codes(codes, is_uniform)
        if file.is_colour:
            _update_counter(self.colours, uniform_counts)
            if (codes[1:] == codes[0]).all():
                self.levels.update(_count_selected_codes(codes[:1], is_valid))
                self.uniform_levels.update({rgb[0]: n for rgb, n in uniform_counts.items()})
            return
        counts = _count_selected_codes(codes, is_valid)
        if file.table is None:
            _update_counter(self.values, uniform_counts if file.is_lossy else counts)
            _update_counter(self.levels, counts)
            _update_counter(self.uniform_levels, uniform_counts)
            return
        for value, count in counts.items():
            colour = tuple(file.table[value, :3].tolist())
            self._palette_entry_counts[value, colour] += count
            if len(set(colour)) == 1:
                self.levels[colour[0]] += count
                self.uniform_levels[colour[0]] += uniform_counts.get(value, 0)

    def _merge_palette_entries(self) -> None:
        colour_by_value = {value: colour for value, colour in self._palette_entry_counts}
        is_greyscale = all(
            len(set(colour)) == 1 for colour in (*self.colours, *colour_by_value.values())
        )
        # Decode by index only if the palettes agree, since editors may reorder them.
        palettes_agree = (
            len(colour_by_value)
            == len(self._palette_entry_counts)
            == len(set(colour_by_value.values()))
        )
        by_index = not is_greyscale and not self.colours and (palettes_agree or bool(self.values))
        self.table_colours = colour_by_value if by_index else {}
        self.paletted_colours: Counter[Any] = Counter()
        for (value, colour), count in self._palette_entry_counts.items():
            self.paletted_colours[colour] += count
            (self.values if by_index else self.colours)[value if by_index else colour] += count
        if is_greyscale:
            self.values.update({colour[0]: count for colour, count in self.colours.items()})
            self.colours.clear()
        else:
            self.levels.clear()


def _count_selected_codes(codes: np.ndarray, mask: np.ndarray) -> dict[Any, int]:
    return count_codes(np.stack([band[mask] for band in codes]))


def _update_counter(counter: Counter[Any], counts: dict[Any, int]) -> None:
    if len(counter) > _MAX_CODE_COUNT:
        counts = {code: count for code, count in counts.items() if code in counter}
    counter.update(counts)
