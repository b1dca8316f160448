"""Arrays as inputs. They pass through temporary files, so they are read exactly as files are."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import rasterio

from mmseg_diff.errors import InputError
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.urls import parse_path
from mmseg_diff.mapping.model_setup import ModelSetup


class ArrayFiles:
    """Converts the arguments of ``predict`` to paths. Only an array creates a file."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self.descriptions: dict[Path, str] = {}

    @cached_property
    def _directory(self) -> Path:
        return Path(self._stack.enter_context(TemporaryDirectory()))

    def _reserve_path(self, name: str) -> Path:
        # Each has its own directory, because a DSM is compared with the files beside it.
        path = self._directory / name / "array.tif"
        self.descriptions[path] = f"the {name} array"
        return path

    @property
    def map_path(self) -> Path:
        """The map of a call that has no ``out``."""
        return self._directory / "map.tif"

    def read_map(self) -> np.ndarray:
        with open_raster(self.map_path) as raster:
            return raster.read(1)

    def convert_heights(self, heights: Any, name: str) -> Any:
        if not _is_array(heights):
            return heights
        return _write_height_array(self._reserve_path(name), heights, name)

    def convert_images(self, images: Any, setup: ModelSetup) -> list[Path]:
        if not _is_array(images):
            names = [images] if isinstance(images, str | os.PathLike) else list(images)
            if not all(isinstance(name, str | os.PathLike) for name in names):
                raise InputError("images must be paths or one array. Map each array in a call.")
            return list(map(parse_path, names))
        if setup.heights and not (setup.heights.dsm or setup.heights.without_height):
            raise InputError(
                "The model takes heights. Pass dsm, an (H, W) array on the image's grid"
                + (', or dsm="none" to map without.' if setup.bands.height_optional else ".")
            )
        band_count = None if setup.band_indexes else setup.bands.optical
        return [_write_image_array(self._reserve_path("image"), images, band_count)]


@contextmanager
def open_array_files() -> Iterator[ArrayFiles]:
    """Delete the files afterwards. An error names an array, and not its file."""
    with ExitStack() as stack:
        files = ArrayFiles(stack)
        try:
            yield files
        except InputError as error:
            for path, description in files.descriptions.items():
                error.args = (str(error).replace(str(path), description),)
            raise


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__")


def _write_image_array(path: Path, image: Any, band_count: int | None) -> Path:
    """Write an (H, W), (H, W, bands) or (bands, H, W) array.

    The band axis is the one of length ``band_count``, or else the shorter of the first and last.
    """
    values = _convert_array(image, "image")
    if values.ndim == 2:
        return _write_array(path, values[None])
    first, _, last = values.shape
    is_band_last = last == band_count or (first != band_count and last <= first)
    return _write_array(path, values.transpose(2, 0, 1) if is_band_last else values)


def _write_height_array(path: Path, heights: Any, name: str) -> Path:
    """Write an (H, W) array, which may have a band axis of length 1."""
    values = _convert_array(heights, name)
    if values.ndim == 3 and 1 not in values.shape[::2]:
        raise InputError(f"The {name} array has shape {values.shape}. Pass one of shape (H, W).")
    if values.ndim == 3:
        values = values[0] if len(values) == 1 else values[..., 0]
    return _write_array(path, values[None])


def _convert_array(array: Any, name: str) -> np.ndarray:
    values = np.asanyarray(array.detach().cpu() if hasattr(array, "detach") else array)
    if values.ndim not in (2, 3) or not values.size or values.dtype.kind not in "uif":
        raise InputError(
            f"The {name} array has shape {values.shape} and type {values.dtype}. Pass the "
            "numbers of one scene, with two or three axes."
        )
    dtype = np.float32 if values.dtype == np.float16 else values.dtype.newbyteorder("=")
    return values.astype(dtype, copy=False)


def _write_array(path: Path, values: np.ndarray) -> Path:
    count, height, width = values.shape
    path.parent.mkdir()
    layout = {"count": count, "height": height, "width": width, "dtype": values.dtype}
    with rasterio.open(path, "w", "GTiff", photometric="minisblack", **layout) as raster:
        raster.write(np.ma.getdata(values))
        if np.ma.is_masked(values):
            raster.write_mask(~np.ma.getmaskarray(values).all(0))
    return path
