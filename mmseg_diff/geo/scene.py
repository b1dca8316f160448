"""The reader that training, testing and mapping share."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import ClassVar
from weakref import WeakSet

import numpy as np
from rasterio.env import get_gdal_config, set_gdal_config
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.height.dsm import DsmReader
from mmseg_diff.geo.height.reader import HeightReader
from mmseg_diff.geo.image import ImageReader
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.labels.polygons import PolygonLabels
from mmseg_diff.geo.labels.rasters import RasterLabels
from mmseg_diff.geo.labels.reader import open_labels
from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.windows import get_full_window
from mmseg_diff.geo.scene_files import Scene

_MAX_READERS = 256
_FILES_PER_READER = 6  # An image, a label, a DSM and a DTM, and some masks or overviews.
# The first holds all files of a 6,000 px scene. There may be many workers.
_MAX_CACHE_BYTES, _MAX_WORKER_CACHE_BYTES = 384 << 20, 128 << 20


class SceneReader:
    """Reads windows of a scene. Window coordinates are relative to the full image."""

    def __init__(self, scene: Scene, bands: Bands, legend: Legend | None = None) -> None:
        self.scene, self.bands, self.legend = scene, bands, legend
        self.image = ImageReader(scene.image, bands, scene.band_indexes)
        self.region = scene.region or get_full_window(self.image.raster.shape)

    @cached_property
    def height(self) -> HeightReader:
        return HeightReader(self.scene, self.image.raster, self.bands)

    @property
    def dsm(self) -> DsmReader:
        return self.height.dsm

    @cached_property
    def labels(self) -> RasterLabels | PolygonLabels:
        return open_labels(self.scene, self.image.raster, self.legend)

    @cached_property
    def pseudo_labels(self) -> DatasetReader:
        assert self.scene.pseudo_label is not None
        return open_raster(self.scene.pseudo_label)

    @property
    def reads_dsm(self) -> bool:
        return bool(self.bands.height) and not self.scene.without_height

    def list_rasters(self) -> list[DatasetReader]:
        return [self.image.raster, self.dsm.raster] if self.reads_dsm else [self.image.raster]

    def check_ranges(self) -> None:
        self.image.check_range(self.bands)
        if self.reads_dsm and (self.scene.dsm is None or self.image.sample_pixels().size):
            self.dsm.check_range(self.bands)

    def read(self, window: Window) -> np.ndarray:
        """Float32 (channels, H, W): the optical bands, NaN at nodata, then height above ground."""
        pixels = np.empty((self.bands.channels, window.height, window.width), np.float32)
        self.image.read(window, out=pixels[: self.bands.optical])
        if self.bands.height:
            pixels[-1] = self._read_height(window) if self.reads_dsm else np.nan
        return pixels

    def _read_height(self, window: Window) -> np.ndarray | float:
        return self.height.read(window)


class ReaderPool:
    """An LRU cache of readers. All pools of a process share its limit on open files.

    A reader's files close when the last reference to it is dropped.
    """

    _pools: ClassVar["WeakSet[ReaderPool]"] = WeakSet()

    def __init__(self, inputs: InputSpec) -> None:
        self._inputs, self._pid = inputs, os.getpid()
        self._readers: dict[Scene, SceneReader] = {}
        self._pools.add(self)

    def __getitem__(self, scene: Scene) -> SceneReader:
        if self._pid != os.getpid():  # GDAL's handles are not fork-safe.
            self._readers, self._pid = {}, os.getpid()
        if (reader := self._readers.pop(scene, None)) is None:
            caches = [pool._readers for pool in self._pools]
            while sum(map(len, caches)) >= get_reader_limit():
                largest_cache = max(caches, key=len)
                del largest_cache[next(iter(largest_cache))]
            reader = SceneReader(scene, self._inputs.bands, self._inputs.legend)
        self._readers[scene] = reader
        return reader

    def __reduce__(self) -> tuple:
        return type(self), (self._inputs,)


def get_reader_limit() -> int:
    """Leave half of the file descriptors to data workers' tensors, CUDA and the host program."""
    file_limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    if file_limit < 0:
        return _MAX_READERS
    return min(max(file_limit // (2 * _FILES_PER_READER), 1), _MAX_READERS)


@contextmanager
def limit_block_cache() -> Iterator[None]:
    """Cap GDAL's cache, whose default is 5% of memory in each process, unless the user set it."""
    cache_bytes = get_gdal_config("GDAL_CACHEMAX")
    limit = _MAX_WORKER_CACHE_BYTES if multiprocessing.parent_process() else _MAX_CACHE_BYTES
    if "GDAL_CACHEMAX" in os.environ or cache_bytes <= limit:
        yield
        return
    set_gdal_config("GDAL_CACHEMAX", limit)
    try:
        yield
    finally:
        set_gdal_config("GDAL_CACHEMAX", cache_bytes)
