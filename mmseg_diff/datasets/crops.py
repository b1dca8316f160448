"""Random training crops from a list of scenes."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import RandomState
from rasterio.windows import Window

from mmseg_diff.datasets.label_index import LabelIndex
from mmseg_diff.datasets.loading import build_results, build_scene_results, read_labels
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.raster.scale import measure_magnification
from mmseg_diff.geo.scene import ReaderPool, SceneReader
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.tiling.rescale import Magnification, Resampler, shift_slice

_MAX_ATTEMPTS = 50
_SAMPLE_COUNT, _SAMPLE_SIZE = 64, (64, 64)


class CropReader:
    """Reads crops at the model's pixel size, from scenes drawn in proportion to ground area.

    Args:
        scale_range: The range of a crop's random magnification. None resizes whole scenes.
        balance_classes: Draw crops at labels, and at rare classes more often.
        balanced_fraction: As in :class:`LabelIndex`.
    """

    def __init__(
        self,
        scenes: Sequence[Scene],
        readers: ReaderPool,
        scale_range: tuple[float, float] | None,
        balance_classes: bool = False,
        balanced_fraction: float = 0.5,
    ) -> None:
        self._scenes, self._readers, self._scale_range = scenes, readers, scale_range
        self.balance_classes, self._balanced_fraction = balance_classes, balanced_fraction
        self._magnifications, self._pixel_areas, pixel_counts = {}, [], []
        for scene in scenes:
            self._magnifications[scene] = magnification = self._measure_magnification(scene)
            self._pixel_areas.append(prod(magnification or (1, 1)))
            pixel_counts.append(readers[scene].region.height * readers[scene].region.width)
        self._cumulative_areas = np.multiply(pixel_counts, self._pixel_areas).cumsum()

    @cached_property
    def label_index(self) -> LabelIndex:
        return LabelIndex(self._scenes, self._readers, self._pixel_areas, self._balanced_fraction)

    def _measure_magnification(self, scene: Scene) -> Magnification | None:
        if self._scale_range is None:
            return None
        reader = self._readers[scene]
        return measure_magnification(reader.image.raster, reader.bands.pixel_metres)

    def read_crop(
        self, generator: RandomState, size: Sequence[int], scene: Scene | None = None
    ) -> dict[str, Any]:
        """Return a pipeline's input for a window that holds a label, if one can be found."""
        for _ in range(_MAX_ATTEMPTS):
            if self.balance_classes and not scene:
                scene_index, *location = self.label_index.draw_location(generator)
                crop = self._draw_crop(generator, size, self._scenes[scene_index], location)
            else:
                crop = self._draw_crop(generator, size, scene or self._draw_scene(generator))
            labels = crop.read_labels()
            if labels is None or labels.min() != IGNORE:
                break
        return crop.build_results(crop.read_pixels(), labels, size)

    def estimate_labelled_fraction(self) -> float:
        """Return the fraction of the imagery that has labels, from a fixed sample of windows."""
        generator, labelled_count, valid_count = RandomState(0), 0, 0
        for _ in range(_SAMPLE_COUNT):
            crop = self._draw_crop(generator, _SAMPLE_SIZE, self._draw_scene(generator))
            valid_mask = ~np.isnan(crop.read_pixels()[0])
            labelled_count += int((valid_mask & (crop.read_labels() != IGNORE)).sum())
            valid_count += int(valid_mask.sum())
        return labelled_count / max(valid_count, 1)

    def _draw_scene(self, generator: RandomState) -> Scene:
        areas = self._cumulative_areas
        return self._scenes[int(areas.searchsorted(generator.random() * areas[-1]))]

    def _draw_crop(
        self,
        generator: RandomState,
        size: Sequence[int],
        scene: Scene,
        location: Sequence[int] | None = None,
    ) -> "Crop":
        """Draw a window in the scene's region, which contains the pixel ``location`` if given."""
        reader, magnification = self._readers[scene], self._magnifications[scene]
        if self._scale_range is None:
            return Crop(reader, reader.region, size, resample=False)
        scale, axes = generator.uniform(*self._scale_range), []
        for axis, (first, stop) in enumerate(reader.region.toranges()):
            side, factor = size[axis], scale * (magnification[axis] if magnification else 1)
            length = min(max(round(side / factor), 1), stop - first)
            if length == stop - first:
                side = min(max(round(length * factor), 1), side)
            if location:
                start = min(
                    max(location[axis] - int(generator.randint(length)), first), stop - length
                )
            else:
                start = first + int(generator.randint(stop - first - length + 1))
            axes.append((start, length, side))
        (top, left), (height, width), scaled_size = zip(*axes, strict=True)
        window = Window(left, top, width, height)
        return Crop(reader, window, scaled_size, resample=magnification is not None)


class Crop:
    """A window of a scene, whose size after magnification is ``shape``.

    Args:
        resample: Read the window at ``shape``, and not at its own size.
    """

    def __init__(
        self, reader: SceneReader, window: Window, shape: Sequence[int], resample: bool
    ) -> None:
        self._reader, self._window, self._shape = reader, window, shape
        self._resampler = None
        if resample:
            self._resampler = Resampler((window.height, window.width), shape, reader.bands.channels)
            self._slices = slice(0, shape[0]), slice(0, shape[1])

    def build_results(
        self, pixels: np.ndarray, labels: np.ndarray | None, size: Sequence[int]
    ) -> dict[str, Any]:
        """Return a pipeline's input, magnified and padded to ``size``."""
        reader, scaled_size = self._reader, self._shape
        results = build_scene_results(reader, pixels, labels)
        if results["img_shape"] != tuple(size):
            pixels = np.moveaxis(results["img"], -1, 0)
            pixels = _resize_and_pad(pixels, scaled_size, size, "bilinear", np.nan)
            results.update(build_results(pixels, reader.bands))
            if labels is not None:
                labels = _resize_and_pad(labels[None], scaled_size, size, "nearest-exact", IGNORE)
                results["gt_seg_map"] = labels[0]
        return {**results, "nodata": None, "seg_fields": [] if labels is None else ["gt_seg_map"]}

    def _locate_tile(self, rows: slice, columns: slice) -> Window:
        top, left = self._window.row_off, self._window.col_off
        return Window.from_slices(shift_slice(rows, top), shift_slice(columns, left))

    def read_labels(self) -> np.ndarray | None:
        if self._reader.legend is None:
            return None
        if self._resampler is None:
            return read_labels(self._reader, self._window)
        return self._resampler.read_nearest(
            lambda *tile: read_labels(self._reader, self._locate_tile(*tile)), *self._slices
        )

    def read_pixels(self) -> np.ndarray:
        if self._resampler is None:
            return self._reader.read(self._window)
        return self._resampler.read_averages(
            lambda *tile: self._reader.read(self._locate_tile(*tile)), *self._slices
        )


def _resize_and_pad(
    channels: np.ndarray,
    scaled_size: Sequence[int],
    size: Sequence[int],
    mode: str,
    fill_value: float,
) -> np.ndarray:
    resized = F.interpolate(torch.from_numpy(channels)[None], list(scaled_size), mode=mode)[0]
    padding = (0, size[1] - scaled_size[1], 0, size[0] - scaled_size[0])
    return F.pad(resized, padding, value=fill_value).numpy()
