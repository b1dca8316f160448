"""A scene's probabilities, kept on disk and updated with an old map and with corrections."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from rasterio.windows import Window, intersect
from torch import Tensor

from mmseg_diff.geo.labels.marks import Mark
from mmseg_diff.geo.labels.prior import PriorReader
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.raster.scale import measure_magnification
from mmseg_diff.geo.raster.windows import get_full_window, pad_window
from mmseg_diff.geo.scene import SceneReader
from mmseg_diff.guidance import fusion
from mmseg_diff.guidance.corrections import COVER_MARGIN, REACH, STRIDE, Corrections, MarkSeeds
from mmseg_diff.guidance.plane_file import PlaneFile
from mmseg_diff.guidance.registration import MAX_OFFSET, RegisteredPrior
from mmseg_diff.guidance.windows import (
    compute_log_softmax,
    expand_window,
    iterate_tiles,
    read_padded,
)
from mmseg_diff.imports import import_extra
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.stitching import iterate_scene_blocks
from mmseg_diff.tiling.rescale import Resampler, magnify_shape, shift_slice

logger = logging.getLogger(__name__)

_MAX_OPTICAL_BANDS = 4
_POLYGON_INSET = 4


class GuidedBlock(NamedTuple):
    """A ``StitchedBlock``, with the prior's value where the map changed, or else ``IGNORE``."""

    rows: slice
    columns: slice
    pixels: Tensor
    probabilities: Tensor
    changed_from: np.ndarray | None


def _build_seeds(mark: Mark, scale: tuple[float, float]) -> MarkSeeds:
    """A polygon spreads from inside, so that an outline on an object's edge does not cross it."""
    shapely = import_extra("shapely", "vector")
    source = shape = shapely.transform(mark.shape, lambda points: points * scale[::-1])
    left, top, right, bottom = map(int, shape.bounds)
    holes = shapely.multipolygons(shapely.polygons(shapely.get_rings(shape)[1:]))
    if shape.area:
        core = shape.buffer(-_POLYGON_INSET)
        source = shape.representative_point() if core.is_empty else core.boundary
    shapely.prepare(surroundings := shape.buffer(COVER_MARGIN))
    return MarkSeeds(
        mark.class_index,
        shapely.get_coordinates(shapely.segmentize(source, 1))[:, ::-1],
        (slice(top, bottom + 1), slice(left, right + 1)),
        covers=lambda y, x: shapely.contains_xy(surroundings, x, y),
        excludes=(lambda y, x: shapely.contains_xy(holes, x, y)) if holes else None,
        is_area=shape.area > 0,
    )


class GuidedScene:
    """Runs the model once. Every window that is read afterwards has the prior and all marks.

    The work is on the model's grid, so its distances suit imagery of any pixel size. The file holds
    the logits less their maximum, whose order float16 preserves, and then the normalised pixels.

    Args:
        directory: Holds the temporary files, of two bytes per class and band for each pixel.
        report_progress: Is called with a number of the scene's pixels after each step.
    """

    def __init__(
        self,
        predictor: WindowPredictor,
        reader: SceneReader,
        directory: Path,
        prior: PriorReader | None = None,
        report_progress: Callable[[int], None] = lambda pixel_count: None,
        warn: Callable[[str], None] = logger.warning,
    ) -> None:
        self._reader, self._prior, self.shape = reader, prior, reader.image.raster.shape
        magnification = measure_magnification(reader.image.raster, reader.bands.pixel_metres)
        self._model_shape = magnify_shape(self.shape, magnification)
        self._scale = self._model_shape[0] / self.shape[0], self._model_shape[1] / self.shape[1]
        self._class_count, bands = predictor.model.num_classes, reader.bands
        self._bands = [*range(min(bands.optical, _MAX_OPTICAL_BANDS)), *[-1] * bool(bands.height)]
        self._depth = self._class_count + len(self._bands)
        self._to_model = Resampler(self.shape, self._model_shape, bands.channels)
        self._to_scene = Resampler(self._model_shape, self.shape, self._depth, interpolate=True)
        self._file = PlaneFile(self._depth, self._model_shape, directory)
        self._store_prediction(predictor, report_progress)
        if prior and self._store_fusion(prior, directory) < np.mean(fusion.MATCH_RANGE):
            warn(
                f"The prior matches no part of {reader.scene.image}, so it has almost no effect, "
                "and differences from it may not be changes. Check its class codes, and that it "
                f"is shifted by at most {MAX_OFFSET} px."
            )
        self._corrections = Corrections(self._read_planes, self._model_shape)
        self._marks: list[tuple[Mark, Window]] = []

    def close(self) -> None:
        self._file.close()

    def _store_prediction(
        self, predictor: WindowPredictor, report_progress: Callable[[int], None]
    ) -> None:
        def read_scene(rows: slice, columns: slice) -> np.ndarray:
            return self._reader.read(Window.from_slices(rows, columns))

        def read(rows: slice, columns: slice) -> Tensor:
            if self._model_shape == self.shape:
                return torch.from_numpy(read_scene(rows, columns))
            return torch.from_numpy(self._to_model.read_averages(read_scene, rows, columns))

        model = predictor.model
        for block in iterate_scene_blocks(predictor, read, self._model_shape):
            logits = block.probabilities.clamp(min=1e-12).log_()
            logits -= logits.amax(0)
            inputs = block.pixels.to(model.device)
            pixels = model.data_preprocessor.normalise(inputs[None])[0, self._bands].clamp(-99, 99)
            pixels[0].masked_fill_(inputs[0].isnan(), torch.nan)
            self._file.write(torch.cat([logits, pixels]).cpu().numpy(), block.rows, block.columns)
            report_progress(round(logits[0].numel() / self._scale[0] / self._scale[1]))

    def _store_fusion(self, prior: PriorReader, directory: Path) -> float:
        """Store the fused logits, and the registered prior as last plane. Return the best match."""
        count, shape, margin = self._class_count, self._model_shape, fusion.FUSION_MARGIN

        def read_prior(rows: slice, columns: slice) -> np.ndarray:
            return self._to_model.read_nearest(
                lambda *window: prior.read(Window.from_slices(*window)), rows, columns
            )

        def read_probabilities(rows: slice, columns: slice) -> np.ndarray:
            return np.exp(compute_log_softmax(self._file.read(rows, columns)[:count]))

        registered = RegisteredPrior(read_probabilities, read_prior, shape)
        fused_file, matches = PlaneFile(self._depth + 1, shape, directory), []
        for rows, columns in iterate_tiles(shape, self._depth):
            y, x = (slice(s.start, s.stop + -s.stop % fusion.STRIDE) for s in (rows, columns))
            planes = read_padded(self._file.read, y, x, margin, shape)
            classes = read_padded(registered.read, y, x, margin, shape)
            classes[np.isnan(planes[count])] = IGNORE
            if (is_set := classes != IGNORE).any():
                y, x = (slice(s.start - margin, s.stop + margin) for s in (y, x))
                match = registered.compute_match(y, x, fusion.STRIDE)
                matches.append(match[is_set[:: fusion.STRIDE, :: fusion.STRIDE]].max(initial=0))
                logits = fusion.fuse_prior(
                    compute_log_softmax(planes[:count]),
                    prior.allowed_classes[:, classes],
                    np.nan_to_num(planes[count:]),
                    match,
                )
                planes[:count] = logits - logits.max(0)
            core = (shift_slice(s, margin - s.start) for s in (rows, columns))
            fused_file.write(np.concatenate([planes, classes[None]])[:, *core], rows, columns)
        self._file.close()
        self._file = fused_file
        return max(matches, default=1)

    def _read_planes(self, rows: slice, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        planes = self._file.read(rows, columns)
        return planes[: self._class_count], np.nan_to_num(planes[self._class_count : self._depth])

    def add_mark(self, mark: Mark) -> Window:
        """Return the window outside which the map has not changed."""
        self._corrections.add_mark(_build_seeds(mark, self._scale))
        left, top, right, bottom = map(int, mark.shape.bounds)
        self._marks.append((mark, Window(left, top, right - left + 1, bottom - top + 1)))
        return self._get_affected_window(self._marks[-1][1])

    def remove_last_mark(self) -> Window:
        self._corrections.remove_last_mark()
        return self._get_affected_window(self._marks.pop()[1])

    def _get_affected_window(self, bounds: Window) -> Window:
        margin = int((REACH + COVER_MARGIN + 3 * STRIDE) / min(self._scale)) + 1
        return pad_window(bounds, margin, self.shape)

    def iterate_blocks(
        self, window: Window | None = None, with_changes: bool = False
    ) -> Iterator[GuidedBlock]:
        """Yield blocks on the scene's grid that cover ``window``, by default the whole scene."""
        window = window or get_full_window(self.shape)
        for rows, columns in iterate_tiles((window.height, window.width), self._depth):
            rows, columns = shift_slice(rows, window.row_off), shift_slice(columns, window.col_off)
            block_window = Window.from_slices(rows, columns)
            if self._model_shape == self.shape:
                probabilities = self._read_probabilities(rows, columns)
            else:
                probabilities = self._to_scene.read_averages(
                    self._read_probabilities, rows, columns
                )
            self._burn_marks(probabilities, block_window)
            pixels = self._reader.image.read(block_window)
            changes = None
            if with_changes and self._prior:
                changes = self._to_scene.read_nearest(self._read_changes, rows, columns)
            tensors = torch.from_numpy(pixels), torch.from_numpy(probabilities)
            yield GuidedBlock(rows, columns, *tensors, changes)

    def _read_probabilities(self, rows: slice, columns: slice) -> np.ndarray:
        planes = self._file.read(rows, columns)
        logits = planes[: self._class_count]
        self._corrections.apply(logits, rows, columns)
        return torch.from_numpy(logits).softmax(0).numpy()

    def _read_changes(self, rows: slice, columns: slice) -> np.ndarray:
        assert self._prior is not None
        y, x = expand_window(rows, columns, fusion.CHANGE_MARGIN, self._model_shape)
        classes = self._file.read(y, x)[-1].astype(np.uint8)
        is_allowed = self._prior.allowed_classes[:, classes]
        classes[~fusion.find_changes(self._read_probabilities(y, x), is_allowed)] = IGNORE
        return classes[shift_slice(rows, -y.start), shift_slice(columns, -x.start)]

    def _burn_marks(self, probabilities: np.ndarray, window: Window) -> None:
        """Make the marked pixels certain. Where marks overlap, the later one takes precedence."""
        marks = [mark for mark, bounds in self._marks if intersect(bounds, window)]
        if marks:
            classes = np.full(probabilities.shape[1:], IGNORE, np.uint8)
            for mark in marks:
                mark.burn(classes, window)
            is_marked = classes != IGNORE
            probabilities[:, is_marked] = np.eye(self._class_count)[:, classes[is_marked]]
