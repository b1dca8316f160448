"""Mapping regions of a mosaic: its tiles, the whole of it, or an area of interest."""

import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

import torch
from rasterio.windows import Window, union

from mmseg_diff.errors import InputError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.mosaic_reader import MosaicReader
from mmseg_diff.geo.raster.scale import measure_magnification
from mmseg_diff.geo.raster.windows import (
    WindowIndex,
    get_relative_window,
    intersect_windows,
    pad_window,
    shift_window,
)
from mmseg_diff.geo.tiles import Tile
from mmseg_diff.guidance.corrections import REACH
from mmseg_diff.guidance.fusion import FUSION_MARGIN
from mmseg_diff.mapping.guidance_files import GuidanceFiles
from mmseg_diff.mapping.guided_scene import GuidedBlock, GuidedScene
from mmseg_diff.mapping.outputs import Block, MappedScene, Output
from mmseg_diff.mapping.partial_scene import PartialScene
from mmseg_diff.mapping.plan import HEIGHT_GAP_TAG, Job, Region
from mmseg_diff.mapping.stream import Layers, compute_layers, write_layers
from mmseg_diff.mapping.vector_outputs import Changes
from mmseg_diff.models.segmentors.predictor import WindowPredictor

logger = logging.getLogger(__name__)

_SPOOL_MEMORY_BYTES = 64 << 20
_MAX_LOADED_BYTES = 2 << 20


class PendingRegion(NamedTuple):
    """A job that has a region, and those of its outputs that are missing."""

    job: Job
    region: Region
    outputs: Sequence[Output]


class RegionMapper:
    """Runs the model once over several regions of one mosaic.

    A tile that cannot be read fails the regions that it is in, and is nodata for the others.

    Args:
        bounds: The window to set up. It contains the regions and does not depend on which are
            pending, so that a rerun estimates the same ground.
    """

    def __init__(
        self,
        predictor: WindowPredictor,
        bands: Bands,
        guidance: GuidanceFiles,
        pending: Sequence[PendingRegion],
        bounds: Window,
    ) -> None:
        self._pending, self._guidance = pending, guidance
        self._mosaic, self._area, _ = pending[0].region
        self._index = WindowIndex(item.region.window for item in pending)
        shape = self._mosaic.grid.shape
        magnification = measure_magnification(self._mosaic.grid, bands.pixel_metres)
        if guidance.list_paths():
            margin = (REACH + FUSION_MARGIN) / min(magnification or (1, 1))
            bounds = pad_window(bounds, int(margin), shape)
        self._scene = PartialScene(predictor, shape, magnification, bounds)
        self._errors: dict[int, InputError] = {}
        # The callback omits self, since a reference cycle would keep the tiles' files open.
        errors, index, area = self._errors, self._index, self._area

        def record_error(tile: Tile, error: InputError) -> None:
            for position in index.query(tile.window):
                if not area or area.intersects(tile.window):
                    errors.setdefault(position, error)
            if len(errors) == len(pending) == 1:
                raise error

        self._reader = MosaicReader(self._mosaic, self._scene.input_window, bands, record_error)
        self._reader.check_ranges()

    def _is_required(self, window: Window) -> bool:
        return bool(self._index.query(window)) and (not self._area or self._area.intersects(window))

    def write_region(
        self, position: int, blocks: Iterable[Layers], scene: MappedScene, outputs: Sequence[Output]
    ) -> None:
        """Write an item of :meth:`iterate_regions`, or raise the error of its tile."""
        job, region, _ = self._pending[position]
        if self._reader.bands.height and position not in self._errors:
            fraction = self._reader.measure_gap_fraction(region.window, job.scene.image)
            scene.tags[HEIGHT_GAP_TAG] = f"{fraction:.4f}"
        if position in self._errors:
            raise self._errors[position]
        write_layers(blocks, scene, outputs)

    def _iterate_layers(self, progress: Callable[[int], None]) -> Iterator[tuple[int, Layers]]:
        """Yield the position of a pending region, and a block in that region's coordinates."""
        reader = self._reader
        for note in reader.dsm.list_coverage_notes() if reader.reads_dsm else []:
            logger.warning(note)
        for block in self._iterate_blocks(progress):
            for position in self._index.query(Window.from_slices(block.rows, block.columns)):
                _, region, outputs = self._pending[position]
                yield position, compute_layers(_crop_block(block, region), outputs)
            del block  # Frees its arrays before the next block is computed.
        for note in reader.image.notes:
            logger.warning(note)

    def iterate_regions(
        self, progress: Callable[[int], None]
    ) -> Iterator[tuple[int, Iterable[Layers]]]:
        """Yield each region once it is complete. Until then, its blocks are in a temporary file.

        A small region's blocks are a list. Others must be consumed before the next region.
        """
        if len(self._pending) == 1:  # Its blocks need not wait.
            yield 0, (layers for _, layers in self._iterate_layers(progress))
            return
        windows = [item.region.window for item in self._pending]
        missing_counts = [window.width * window.height for window in windows]
        offsets: list[list[int]] = [[] for _ in windows]
        byte_counts = [0] * len(windows)
        with SpooledTemporaryFile(_SPOOL_MEMORY_BYTES, dir=str(self._create_directory())) as file:

            def load_layers(offset: int) -> Layers:
                file.seek(offset)
                return pickle.load(file)

            for position, layers in self._iterate_layers(progress):
                offsets[position].append(file.seek(0, 2))
                pickle.dump(layers, file)
                byte_counts[position] += file.tell() - offsets[position][-1]
                missing_counts[position] -= layers.classes.size
                if not missing_counts[position]:
                    blocks = map(load_layers, offsets[position])
                    is_small = byte_counts[position] <= _MAX_LOADED_BYTES
                    yield position, list(blocks) if is_small else blocks

    def _create_directory(self) -> Path:
        (directory := self._pending[0].outputs[0].path.parent).mkdir(parents=True, exist_ok=True)
        return directory

    def _iterate_blocks(self, progress: Callable[[int], None]) -> Iterator[Block]:
        reader, guidance = self._reader, self._guidance
        tiles = [tile.scene for tile in self._mosaic.list_tiles(reader.window)]
        prior = guidance.open_prior(reader.scene, reader.image.raster, logger.warning, tiles)
        if not (marks := guidance.list_marks(reader.image.raster)) and not prior:
            for block in self._scene.iterate_blocks(reader, self._is_required):
                window = Window.from_slices(block.rows, block.columns)
                for position in self._index.query(window):
                    part = intersect_windows(window, self._pending[position].region.window)
                    assert part is not None
                    progress(part.width * part.height)
                yield block
            return
        predictor, directory = self._scene.build_predictor(), self._create_directory()
        with closing(GuidedScene(predictor, reader, directory, prior, progress)) as guided:
            for mark in marks:
                guided.add_mark(mark)
            outputs = [output for item in self._pending for output in item.outputs]
            with_changes = any(isinstance(output, Changes) for output in outputs)
            target = get_relative_window(compute_bounds(self._pending), reader.window)
            for part in guided.iterate_blocks(target, with_changes):
                window = shift_window(Window.from_slices(part.rows, part.columns), reader.window)
                rows, columns = window.toslices()
                yield part._replace(rows=rows, columns=columns)


def compute_bounds(items: Sequence[PendingRegion] | Sequence[Job]) -> Window:
    """Return the window that contains the regions of ``items``."""
    bounds = union([item.region.window for item in items if item.region])
    return Window(*(round(value) for value in bounds.flatten()))


def _crop_block(block: Block, region: Region) -> GuidedBlock:
    """Return the part of ``block`` in ``region``, with nodata outside the area of interest."""
    block_window = Window.from_slices(block.rows, block.columns)
    window = intersect_windows(block_window, region.window)
    part = (..., *get_relative_window(window, block_window).toslices())
    pixels, changes = block.pixels[part], getattr(block, "changed_from", None)
    if region.area:
        pixels = pixels.masked_fill(torch.from_numpy(~region.area.compute_mask(window)), torch.nan)
    rows, columns = get_relative_window(window, region.window).toslices()
    changes = None if changes is None else changes[part]
    return GuidedBlock(rows, columns, pixels, block.probabilities[part], changes)
