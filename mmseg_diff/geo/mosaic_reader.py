"""Reading a window of a mosaic as one scene."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from threading import RLock
from typing import Any, override

import numpy as np
from rasterio.windows import Window

from mmseg_diff.errors import FileError, InputError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.height.above_ground import read_filled
from mmseg_diff.geo.height.dsm import DsmReader, check_gap_fraction
from mmseg_diff.geo.height.mosaic import HeightMosaic, MosaicDsmReader
from mmseg_diff.geo.height.raster import SURFACE_NAMES, TERRAIN_NAMES, HeightRaster
from mmseg_diff.geo.height.reader import get_dsm_path
from mmseg_diff.geo.height.surface import sample_grid
from mmseg_diff.geo.image import ImageReader
from mmseg_diff.geo.raster.scale import measure_magnification
from mmseg_diff.geo.raster.windows import (
    get_relative_window,
    intersect_windows,
    pad_window,
    shift_window,
)
from mmseg_diff.geo.scene import SceneReader, get_reader_limit
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.tiles import Mosaic, Tile, TileCache

_IMAGE_MARGIN = 32  # So that no tile's values are judged by a strip of a few pixels.


class _MosaicImage:
    """The part of ``ImageReader`` that mapping uses."""

    def __init__(
        self,
        mosaic: Mosaic,
        window: Window,
        bands: Bands,
        on_error: Callable[[Tile, InputError], None],
        lock: AbstractContextManager,
    ) -> None:
        self.raster, self._window, self._lock = mosaic.grid.crop(window), window, lock
        self._band_count = bands.optical
        notes: dict[str, None] = {}
        self.notes = notes.keys()
        region = pad_window(window, _IMAGE_MARGIN, mosaic.grid.shape)

        def open_tile(tile: Tile) -> ImageReader:
            part = get_relative_window(intersect_windows(region, tile.window), tile.window)
            image = ImageReader(tile.scene.image, bands, tile.scene.band_indexes, part)
            image.check_range(bands)
            notes.update(dict.fromkeys(image.notes))
            return image

        self._tiles = TileCache(mosaic, open_tile, on_error, 2 * get_reader_limit())

    def read(self, window: Window, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = np.empty((self._band_count, window.height, window.width), np.float32)
        with self._lock:
            return self._tiles.read(shift_window(window, self._window), out, ImageReader.read)


class MosaicReader(SceneReader):
    """Reads windows that are relative to ``window``, from any thread.

    Each tile is decoded as it would be alone. The ground under an absolute DSM is estimated across
    the tiles, in ``window`` and a margin of the model's ``ground_window``.

    Args:
        on_error: As for :class:`TileCache`.
    """

    def __init__(
        self,
        mosaic: Mosaic,
        window: Window,
        bands: Bands,
        on_error: Callable[[Tile, InputError], None],
    ) -> None:
        grid, first_scene = mosaic.grid, mosaic.tiles[0].scene
        self.scene = Scene(grid.name, Path(grid.name), without_height=first_scene.without_height)
        if len(mosaic.tiles) == 1:
            self.scene = first_scene
        self.bands, self.legend, self.window = bands, None, window
        magnification = measure_magnification(grid, bands.pixel_metres) or (1, 1)
        self._extent = pad_window(window, int(bands.ground_window / min(magnification)), grid.shape)
        self._mosaic = Mosaic(grid, mosaic.list_tiles(self._extent))
        self._on_error, self._lock = on_error, RLock()
        image: Any = _MosaicImage(self._mosaic, window, bands, on_error, self._lock)
        self.image = image

    @cached_property
    def _dsm(self) -> DsmReader:
        dsm = self._open_heights(partial(get_dsm_path, bands=self.bands), SURFACE_NAMES)
        if dsm is None:
            raise FileError(self.scene.image, "has no readable DSM. Check the DSM files.")
        dtm = self._open_heights(lambda scene: scene.dtm, TERRAIN_NAMES)
        grid = self._mosaic.grid.crop(self._extent)
        reader = weakref.proxy(self)  # A reference cycle would keep the tiles' files open.
        return MosaicDsmReader(
            dsm, dtm, grid, self.bands, lambda: reader._sample_gaps(reader.window)
        )

    @property
    @override
    def dsm(self) -> DsmReader:
        return self._dsm

    def _open_heights(
        self, get_path: Callable[[Scene], Path | None], band_names: tuple[str, ...]
    ) -> HeightRaster | None:
        def open_tile(tile: Tile) -> HeightRaster | None:
            path = get_path(tile.scene)
            return HeightRaster(path, tile.grid, False, band_names) if path else None

        tiles = self._mosaic.tiles
        if len(tiles) > 1 and len({(tile.scene.dsm, tile.scene.dtm) for tile in tiles}) == 1:
            grid = self._mosaic.grid.crop(self._extent)
            return open_tile(Tile(tiles[0].scene, grid, self._extent))
        cache = TileCache(self._mosaic, open_tile, self._on_error, get_reader_limit())
        first = next(
            filter(None, map(cache.get_reader, cache.mosaic.list_tiles(self.window))), None
        )
        return first and HeightMosaic(first, cache, self._extent)

    @override
    def check_ranges(self) -> None:
        """Check the heights. Each tile's image is checked when it is opened."""
        if self.reads_dsm:
            self.dsm.check_range(self.bands)

    def measure_gap_fraction(self, window: Window, name: Path) -> float:
        """Return the fraction of the valid pixels in a window of the mosaic that have no height.

        Raises:
            FileError: If the model needs more. ``name`` is the image in the message.
        """
        if not self.reads_dsm or self.dsm.is_placeholder:
            return 1.0
        fraction = self._sample_gaps(window)
        if not self.bands.height_optional:
            paths = [tile.scene.dsm for tile in self._mosaic.list_tiles(window)]
            check_gap_fraction(fraction, next(filter(None, paths), self.dsm.raster.name), name)
        return fraction

    def _sample_gaps(self, window: Window) -> float:
        def read_heights(part: Window) -> np.ndarray:
            part = get_relative_window(shift_window(part, window), self._extent)
            return self.dsm.surface.read(part)

        def read_first_band(part: Window) -> np.ndarray:
            return self.image.read(get_relative_window(shift_window(part, window), self.window))[0]

        shape = window.height, window.width
        with self._lock:
            gap_mask = np.isnan(sample_grid(read_heights, shape))
            if gap_mask.any():
                gap_mask = gap_mask[~np.isnan(sample_grid(read_first_band, shape))]
        return float(gap_mask.mean()) if gap_mask.size else 0.0

    @override
    def _read_height(self, window: Window) -> np.ndarray | float:
        if self.dsm.is_placeholder:
            return np.nan
        window = get_relative_window(shift_window(window, self.window), self._extent)
        with self._lock:
            read, shape = self.dsm.read_above_ground, self.dsm.shape
            return read_filled(read, shape, window, self.bands.height_optional)
