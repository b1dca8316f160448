"""The locations of each class in the training labels, from which crops are drawn."""

from collections.abc import Sequence
from math import isqrt

import numpy as np
from numpy.random import RandomState
from rasterio.windows import Window

from mmseg_diff.datasets.loading import read_labels
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.raster.windows import list_region_blocks
from mmseg_diff.geo.scene import ReaderPool, limit_block_cache
from mmseg_diff.geo.scene_files import Scene

_MIN_CELL_SIZE = 16
_MAX_CELL_COUNT = 1 << 19
#: This limit keeps a few isolated pixels from being drawn as often as a whole class.
_MAX_OVERSAMPLING = 200


class LabelIndex:
    """Holds one pixel of each class in each cell of a coarse grid, and the class's area there.

    Args:
        pixel_areas: For each scene, the area of its pixels in pixels of the model.
        balanced_fraction: The fraction of the draws that is divided equally among the classes.

    Attributes:
        area: The labelled area, in pixels of the model.
    """

    @limit_block_cache()
    def __init__(
        self,
        scenes: Sequence[Scene],
        readers: ReaderPool,
        pixel_areas: Sequence[float],
        balanced_fraction: float,
    ) -> None:
        regions = [readers[scene].region for scene in scenes]
        pixel_count = sum(region.height * region.width for region in regions)
        cell_size = max(isqrt(pixel_count // _MAX_CELL_COUNT), _MIN_CELL_SIZE)
        tables = []
        for scene_index, (scene, region) in enumerate(zip(scenes, regions, strict=True)):
            for block in list_region_blocks(region):
                table = _index_block(read_labels(readers[scene], block), block, cell_size)
                tables.append(np.vstack([np.full(table.shape[1], scene_index), table]))
        scene_indices, rows, columns, classes, counts = np.hstack(tables)
        self._locations = np.stack([scene_indices, rows, columns], 1).astype(np.int32)
        entry_pixel_areas = np.asarray(pixel_areas)[scene_indices]
        self.area = float(counts @ entry_pixel_areas)
        # With this cap, a cell on a boundary counts in full for each of its classes.
        areas = counts.clip(max=cell_size**2 // 8) * entry_pixel_areas
        _, class_indices = np.unique(classes, return_inverse=True)
        class_fractions = np.bincount(class_indices, areas) / areas.sum()
        oversampling = np.minimum(1 / (class_fractions * len(class_fractions)), _MAX_OVERSAMPLING)
        class_weights = 1 - balanced_fraction + balanced_fraction * oversampling
        self._cumulative_weights = (areas * class_weights[class_indices]).cumsum()

    def draw_location(self, generator: RandomState) -> list[int]:
        """Return the scene index, the row and the column of a labelled pixel."""
        weights = self._cumulative_weights
        return self._locations[weights.searchsorted(generator.random() * weights[-1])].tolist()


def _index_block(labels: np.ndarray, block: Window, cell_size: int) -> np.ndarray:
    """Return the rows, columns, classes and pixel counts of a block's entries, as (4, n)."""
    height, width = labels.shape
    (positions,) = np.nonzero(labels.ravel() != IGNORE)
    if not positions.size:
        return np.empty((4, 0), int)
    classes = labels.ravel()[positions]
    cells = np.add.outer(
        np.arange(height) // cell_size * -(-width // cell_size), np.arange(width) // cell_size
    )
    class_count = int(classes.max()) + 1
    keys = cells.ravel()[positions] * class_count + classes
    counts = np.bincount(keys)
    last_positions = np.zeros_like(counts)
    np.maximum.at(last_positions, keys, positions)
    (used_keys,) = np.nonzero(counts)
    rows, columns = np.divmod(last_positions[used_keys], width)
    return np.stack(
        [rows + block.row_off, columns + block.col_off, used_keys % class_count, counts[used_keys]]
    )
