"""Mapping one scene. Reading, inference and writing run concurrently, in bounded memory."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from rasterio.windows import Window
from torch import Tensor

from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.raster.measure import measure_pixel_area
from mmseg_diff.geo.raster.scale import measure_magnification
from mmseg_diff.geo.scene import SceneReader
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.mapping.outputs import Block, MappedScene, Output
from mmseg_diff.mapping.plan import AREAS_TAG, HEIGHT_GAP_TAG
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.stitching import iterate_scene_blocks
from mmseg_diff.tiling.stitch import compute_argmax

#: Up to this size, a scene is not worth splitting between threads.
SMALL_SCENE_PIXEL_COUNT = 800 * 800


class Layers(NamedTuple):
    """A block's (1, h, w) class indices, and the values of each output by its path."""

    window: Window
    classes: np.ndarray
    values: dict[Path, np.ndarray]


def open_scene(scene: Scene, bands: Bands, warn: Callable[[str], None]) -> SceneReader:
    """Return a reader, after checking that the scene's values suit the model."""
    reader = SceneReader(scene, bands)
    reader.check_ranges()
    height_notes = reader.dsm.list_coverage_notes() if reader.reads_dsm else []
    for note in (*reader.image.notes, *height_notes):
        warn(note)
    return reader


def build_height_tags(reader: SceneReader) -> dict[str, str]:
    gap_fraction = reader.dsm.gap_fraction if reader.reads_dsm else 1
    return {HEIGHT_GAP_TAG: f"{gap_fraction:.4f}"} if reader.bands.height else {}


def iterate_model_blocks(predictor: WindowPredictor, reader: SceneReader) -> Iterator[Block]:
    def read_pixels(rows: slice, columns: slice) -> Tensor:
        return torch.from_numpy(reader.read(Window.from_slices(rows, columns)))

    def read_optical(rows: slice, columns: slice) -> Tensor:
        return torch.from_numpy(reader.image.read(Window.from_slices(rows, columns)))

    raster = reader.image.raster
    magnification = measure_magnification(raster, reader.bands.pixel_metres)
    return iterate_scene_blocks(predictor, read_pixels, raster.shape, magnification, read_optical)


def compute_classes(block: Block) -> np.ndarray:
    """Return the (1, h, w) class indices, with ``IGNORE`` where the image has no data."""
    classes = compute_argmax(block.probabilities)[None].cpu().numpy()
    np.copyto(classes, IGNORE, where=np.isnan(block.pixels[0].numpy()))
    return classes


def compute_layers(block: Block, outputs: Sequence[Output]) -> Layers:
    classes = compute_classes(block)
    values = {output.path: output.compute_layer(block, classes) for output in outputs}
    return Layers(Window.from_slices(block.rows, block.columns), classes, values)


def write_outputs(
    blocks: Iterable[Block],
    scene: MappedScene,
    outputs: Sequence[Output],
    report_progress: Callable[[int], None] = lambda pixel_count: None,
) -> None:
    # Unlike a generator, map frees each block's arrays before the next block is computed.
    write_layers(
        map(partial(compute_layers, outputs=outputs), blocks), scene, outputs, report_progress
    )


def write_layers(
    blocks: Iterable[Layers],
    scene: MappedScene,
    outputs: Sequence[Output],
    report_progress: Callable[[int], None] = lambda pixel_count: None,
) -> None:
    """Write ``outputs``, and publish them in their order.

    Args:
        report_progress: Is called with the pixel count of each finished block.
    """
    pixel_counts, areas = (np.zeros(len(scene.legend.classes), dtype) for dtype in (int, float))

    def write_block(window: Window, classes: np.ndarray, values: dict[Path, np.ndarray]) -> None:
        for write_layer, output in zip(writers, outputs, strict=True):
            write_layer(window, values[output.path])
        counts = np.array([np.count_nonzero(classes == index) for index in range(len(areas))])
        pixel_counts[:] += counts
        areas[:] += counts * (measure_pixel_area(scene.image, window) or np.nan)

    with ExitStack() as stack:
        writers = [stack.enter_context(output.open(scene)) for output in reversed(outputs)][::-1]
        writer_thread = stack.enter_context(ThreadPoolExecutor(1))
        pending_write: Future | None = None
        for block in blocks:
            if pending_write:
                pending_write.result()
            if prod(scene.image.shape) < SMALL_SCENE_PIXEL_COUNT:
                write_block(*block)
            else:
                pending_write = writer_thread.submit(write_block, *block)
            report_progress(block.classes.size)
        if pending_write:
            pending_write.result()
        scene.tags[AREAS_TAG] = json.dumps([pixel_counts.tolist(), areas.tolist()])
