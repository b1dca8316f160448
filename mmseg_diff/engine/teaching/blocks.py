"""The blocks of each scene that a teacher labels, and a choice of them within a budget."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch
from mmengine.logging import print_log
from numpy.random import RandomState
from rasterio.windows import Window
from torch import Tensor

from mmseg_diff.datasets.crops import Crop
from mmseg_diff.datasets.label_index import LabelIndex
from mmseg_diff.geo.raster.scale import measure_magnification
from mmseg_diff.geo.scene import ReaderPool, SceneReader
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.tiling.rescale import magnify_shape

_DRAWS_PER_BLOCK = 20
#: In pixels of the file, which bounds memory where those are much finer than the model's.
_MAX_STORED_SIZE = 3072
_LOG_INTERVAL = 100


class Block(NamedTuple):
    scene: Scene
    window: Window

    def open_crop(self, reader: SceneReader) -> Crop:
        """Return the block at the pixel size of the reader's bands."""
        magnification = measure_magnification(reader.image.raster, reader.bands.pixel_metres)
        shape = magnify_shape((self.window.height, self.window.width), magnification)
        return Crop(reader, self.window, shape, resample=magnification is not None)

    def read_pixels(self, reader: SceneReader) -> Tensor:
        return torch.from_numpy(self.open_crop(reader).read_pixels())


class BlockGrid:
    """Divides each scene's region into equal blocks of about ``size`` pixels of the model."""

    def __init__(self, scenes: Sequence[Scene], readers: ReaderPool, size: int) -> None:
        self._scenes, self._readers = scenes, readers
        self._edges = [self._compute_edges(readers[scene], size) for scene in scenes]

    @staticmethod
    def _compute_edges(reader: SceneReader, size: int) -> list[list[int]]:
        factors = measure_magnification(reader.image.raster, reader.bands.pixel_metres) or (1, 1)
        edges = []
        for (start, stop), factor in zip(reader.region.toranges(), factors, strict=True):
            block_count = max(round((stop - start) / min(size / factor, _MAX_STORED_SIZE)), 1)
            edges.append(np.linspace(start, stop, block_count + 1, dtype=int).tolist())
        return edges

    def choose_blocks(self, max_count: int) -> list[Block]:
        """Return up to ``max_count`` blocks, spread at random over all scenes."""
        blocks = list(self._iterate_blocks())
        return [blocks[i] for i in sorted(RandomState(0).permutation(len(blocks))[:max_count])]

    def choose_labelled_blocks(self, index: LabelIndex, max_count: int) -> list[Block]:
        """Return up to ``max_count`` blocks that have labels, favouring rare classes."""
        generator, blocks = RandomState(0), dict[Block, None]()
        for _ in range(_DRAWS_PER_BLOCK * max_count):
            scene_index, *location = index.draw_location(generator)
            ranges = []
            for edges, position in zip(self._edges[scene_index], location, strict=True):
                stop_index = np.searchsorted(edges, position, "right")
                ranges.append(edges[stop_index - 1 : stop_index + 1])
            blocks[Block(self._scenes[scene_index], Window.from_slices(*ranges))] = None
            if len(blocks) == max_count:
                break
        return list(blocks)

    def _iterate_blocks(self) -> Iterator[Block]:
        for scene, edges in zip(self._scenes, self._edges, strict=True):
            for ranges in product(*map(pairwise, edges)):
                yield Block(scene, Window.from_slices(*ranges))


def log_progress(blocks: Sequence[Block], activity: str) -> Iterator[Block]:
    for index, block in enumerate(blocks):
        if index % _LOG_INTERVAL == 0:
            print_log(f"{activity}: block {index + 1} of {len(blocks)}.", "current")
        yield block
