"""Images at known positions on one grid, and windows that are assembled from them."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from rasterio.windows import Window

from mmseg_diff.errors import InputError
from mmseg_diff.geo.raster.grid import RasterGrid
from mmseg_diff.geo.raster.windows import WindowIndex, get_relative_window, intersect_windows
from mmseg_diff.geo.scene_files import Scene


class Tile(NamedTuple):
    """A scene, the grid of its image, and its ``window`` on a mosaic's grid."""

    scene: Scene
    grid: RasterGrid
    window: Window


class Mosaic:
    """One or more tiles on a common ``grid``."""

    def __init__(self, grid: RasterGrid, tiles: Sequence[Tile]) -> None:
        self.grid, self.tiles = grid, tiles

    @cached_property
    def _index(self) -> WindowIndex:
        return WindowIndex(tile.window for tile in self.tiles)

    def list_tiles(self, window: Window) -> list[Tile]:
        return [self.tiles[index] for index in self._index.query(window)]


class TileCache[Reader]:
    """Keeps the readers of the ``capacity`` most recently used tiles open.

    Args:
        open_tile: Returns None for a tile that has no such file.
        on_error: Is called for a tile that cannot be read, which is then nodata. It may raise.
    """

    def __init__(
        self,
        mosaic: Mosaic,
        open_tile: Callable[[Tile], Reader | None],
        on_error: Callable[[Tile, InputError], None],
        capacity: int,
    ) -> None:
        self.mosaic, self._on_error = mosaic, on_error

        @lru_cache(capacity)
        def get_reader(tile: Tile) -> Reader | None:
            try:
                return open_tile(tile)
            except InputError as error:
                on_error(tile, error)
                return None

        self.get_reader = get_reader

    def read(
        self, window: Window, out: np.ndarray, read_tile: Callable[[Reader, Window], np.ndarray]
    ) -> np.ndarray:
        """Fill ``out`` for a window of the mosaic. Where tiles overlap, the first value is kept."""
        out[:] = np.nan
        for tile in self.mosaic.list_tiles(window):
            if (reader := self.get_reader(tile)) is None:
                continue
            overlap = intersect_windows(window, tile.window)
            target = out[..., *get_relative_window(overlap, window).toslices()]
            try:
                values = read_tile(reader, get_relative_window(overlap, tile.window))
                np.copyto(target, values, where=np.isnan(target))
            except InputError as error:
                self._on_error(tile, error)
        return out
