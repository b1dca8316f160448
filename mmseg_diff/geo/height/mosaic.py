"""The heights of a mosaic's tiles as one surface, so that the ground is continuous."""

from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Self, override

import numpy as np
from rasterio.windows import Window

from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.height.dsm import DsmReader
from mmseg_diff.geo.height.raster import HeightRaster
from mmseg_diff.geo.raster.grid import RasterGrid
from mmseg_diff.geo.raster.windows import shift_window
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.tiles import TileCache


class HeightMosaic(HeightRaster):
    """Reads windows that are relative to ``extent``. The metadata is that of the tile ``first``."""

    def __init__(self, first: HeightRaster, tiles: TileCache[HeightRaster], extent: Window) -> None:
        vars(self).update(vars(first))
        self._tiles, self._extent, self._replaces_nodata = tiles, extent, False

    @override
    def replace_nodata(self, nodata: float | None) -> Self:
        reader = super().replace_nodata(nodata)
        reader._replaces_nodata = True
        return reader

    @override
    def read(self, window: Window) -> np.ndarray:
        heights = np.empty((window.height, window.width), np.float32)
        return self._tiles.read(shift_window(window, self._extent), heights, self._read_tile)

    def _read_tile(self, tile: HeightRaster, window: Window) -> np.ndarray:
        tile = copy(tile)
        if self._replaces_nodata and tile.nodata in (None, 0):
            tile.nodata = self.nodata
        tile.factor = self.factor * (tile.unit / (self.unit or 1) if tile.unit else 1)
        return tile.read(window)


class MosaicDsmReader(DsmReader):
    """A ``DsmReader`` of heights that are already open.

    Args:
        measure_gaps: Returns ``gap_fraction``.
    """

    def __init__(
        self,
        dsm: HeightRaster,
        dtm: HeightRaster | None,
        grid: RasterGrid,
        bands: Bands,
        measure_gaps: Callable[[], float],
    ) -> None:
        self._set_up(dsm, dtm, Scene(grid.name, Path(grid.name)), grid, bands)
        self._measure_gaps = measure_gaps

    @override
    def _measure_gap_fraction(self) -> float:
        return self._measure_gaps()

    @override
    def check_range(self, bands: Bands) -> None:
        """Coverage is left to the caller, because a gap concerns only the tiles that it is in."""
        if self.surface.valid_samples.size and not self.is_placeholder:
            self._check_kind_and_unit(bands)
