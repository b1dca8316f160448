"""Rasters on an image's grid, written block by block and renamed atomically when complete."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any
from uuid import uuid4
from xml.etree.ElementTree import ParseError

import numpy as np
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.errors import RasterioIOError
from rasterio.io import DatasetReader, DatasetWriter, MemoryFile
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.files import write_file_atomically
from mmseg_diff.geo.legend import IGNORE, Legend, format_codes
from mmseg_diff.geo.writers.class_encoding import (
    CODES_TAG,
    ENCODING_TAG,
    ClassEncoding,
    build_class_encoding,
)
from mmseg_diff.geo.writers.sidecars import write_sidecar
from mmseg_diff.geo.writers.signatures import GRID_TAG, describe_grid, is_complete

_SCRATCH_SUFFIX = ".scratch"
_MAX_MEMORY_SIDE, _MAX_MEMORY_VALUES = 512, 1 << 22
_SMALL_BLOCK_SIDE = 256


@contextmanager
def create_class_raster(
    path: Path, image: DatasetReader, legend: Legend, encoding: ClassEncoding | None = None
) -> Iterator[DatasetWriter]:
    """A paletted class map: a COG, or a PNG for a .png path.

    Args:
        encoding: The caller writes the values of its ``encode_classes``. The default is the class
            indices, with 255 as nodata.
    """
    encoding = encoding or build_class_encoding(legend)
    if path.suffix.lower() == ".png" and encoding.dtype != "uint8":
        raise FileError(
            path,
            f"cannot hold the class codes {format_codes(encoding.values)}, because a paletted PNG "
            "holds 0 to 255. Write a .tif file.",
        )
    is_png = path.suffix.lower() == ".png"
    options = {"driver": "PNG", "write_metadata_as_text": "YES"}
    if not is_png:
        options = _build_cog_options(image, overview_resampling="mode")

    def add_sidecar(temporary_path: Path) -> None:
        if not is_png or Path(f"{temporary_path}.aux.xml").exists():
            write_sidecar(temporary_path, legend, encoding)

    profile = {"count": 1, "dtype": encoding.dtype, "nodata": encoding.nodata}
    with _create_converted_raster(path, image, profile, options, add_sidecar) as raster:
        _write_legend(raster, legend, encoding)
        yield raster


@contextmanager
def create_sparse_class_raster(
    path: Path, image: DatasetReader, legend: Legend
) -> Iterator[DatasetWriter]:
    """A paletted GeoTIFF without overviews, whose cost depends only on the area that is written."""
    profile = {"count": 1, "dtype": "uint8", "nodata": IGNORE, "compress": "deflate", "zlevel": 2}
    with _write_and_verify(path) as temporary_path:
        with create_scratch_raster(temporary_path, image, **profile) as raster:
            _write_legend(raster, legend, build_class_encoding(legend))
            yield raster
        shutil.copyfile(raster.name, temporary_path)  # Unlike GDAL, this raises on a full disk.


def _write_legend(raster: DatasetWriter, legend: Legend, encoding: ClassEncoding) -> None:
    if encoding.dtype in ("uint8", "uint16"):  # TIFF has no colour table for other types.
        colours = {v: (*c, 255) for v, c in zip(encoding.values, legend.palette, strict=True)}
        # A PNG stores nodata as its only transparent entry, so unused entries must be opaque.
        unused = dict.fromkeys(range(256), (0, 0, 0, 255))
        raster.write_colormap(1, {**unused, **colours, encoding.nodata: (0, 0, 0, 0)})
    tags = {f"CLASS_{v}": name for v, name in zip(encoding.values, legend.classes, strict=True)}
    if not encoding.is_identity:
        tags |= {ENCODING_TAG: "codes", CODES_TAG: ",".join(map(str, encoding.values))}
    raster.update_tags(**tags)


@contextmanager
def create_float_raster(
    path: Path, image: DatasetReader, names: list[str]
) -> Iterator[DatasetWriter]:
    """A COG with one named float32 band for each name, and NaN as nodata."""
    # GDAL holds several tiles of all bands at once, and more to compute overviews.
    layout = {"blocksize": "128", "overviews": "NONE"} if len(names) > 32 else {}
    options = _build_cog_options(image, overview_resampling="average", predictor="YES", **layout)
    profile = {"count": len(names), "dtype": "float32", "nodata": np.nan}
    with _create_converted_raster(path, image, profile, options) as raster:
        raster.descriptions = tuple(names)
        yield raster


@contextmanager
def _create_converted_raster(
    path: Path,
    image: DatasetReader,
    profile: dict[str, Any],
    options: dict[str, str],
    add_sidecar: Callable[[Path], None] = lambda temporary_path: None,
) -> Iterator[DatasetWriter]:
    """Yield an intermediate raster, and then copy it to ``path`` with GDAL's ``options``."""
    shape = profile["count"], *image.shape
    is_small = max(image.shape) <= _MAX_MEMORY_SIDE and prod(shape) <= _MAX_MEMORY_VALUES
    if is_small and profile["dtype"] != "int64":  # The MEM driver would lose its nodata value.
        with (
            write_file_atomically(path) as temporary_path,
            _create_raster("", image, driver="MEM", **profile) as raster,
        ):
            raster.write(np.full(shape, profile["nodata"], profile["dtype"]))
            yield raster
            _copy_through_memory(raster, temporary_path, options)
            add_sidecar(temporary_path)
        return
    with _write_and_verify(path) as temporary_path:
        with create_scratch_raster(temporary_path, image, **profile) as raster:
            yield raster
        rasterio.shutil.copy(raster.name, temporary_path, **options)
        add_sidecar(temporary_path)


def _copy_through_memory(raster: DatasetWriter, path: Path, options: dict[str, str]) -> None:
    """Python writes the files and raises on a full disk, so they need no verification."""
    directory, name = uuid4().hex, f"raster{path.suffix}"
    with (
        MemoryFile(dirname=directory, filename=name) as file,
        MemoryFile(dirname=directory, filename=f"{name}.aux.xml") as sidecar,
    ):
        rasterio.shutil.copy(raster, file.name, **options)
        path.write_bytes(file.getbuffer())
        if sidecar.exists() and len(sidecar):
            Path(f"{path}.aux.xml").write_bytes(sidecar.getbuffer())


@contextmanager
def _write_and_verify(path: Path) -> Iterator[Path]:
    """Write atomically and verify the last pixel, since GDAL may not report a full disk."""
    with write_file_atomically(path) as temporary_path:
        try:
            yield temporary_path
            with (
                rasterio.open(temporary_path) as copy,
                rasterio.open(f"{temporary_path}{_SCRATCH_SUFFIX}") as original,
            ):
                last_pixel = Window(copy.width - 1, copy.height - 1, 1, 1)
                if (
                    copy.read(window=last_pixel).tobytes()
                    != original.read(window=last_pixel).tobytes()
                    or not copy.transform.almost_equals(original.transform)
                    or not is_complete(temporary_path)
                ):
                    raise RasterioIOError("the file is truncated")
        except (RasterioIOError, CPLE_BaseError, ParseError) as error:
            raise FileError(
                path, f"could not be written ({error}). Check that its disk has free space."
            ) from error


def create_scratch_raster(
    temporary_path: Path, image: DatasetReader, **profile: Any
) -> DatasetWriter:
    """Create an intermediate tiled TIFF, since a COG cannot be written incrementally."""
    layout = {"tiled": True, "interleave": "band", "sparse_ok": True, "bigtiff": "IF_SAFER"}
    name = f"{temporary_path}{_SCRATCH_SUFFIX}"
    return _create_raster(name, image, driver="GTiff", **layout, **profile)


def _create_raster(name: str, image: DatasetReader, **profile: Any) -> DatasetWriter:
    if not image.transform.is_identity:
        profile.update(transform=image.transform, crs=image.crs)
    profile.update(width=image.width, height=image.height, rpcs=image.rpcs)
    raster = rasterio.open(name, "w", **profile)
    gcps, gcp_crs = image.gcps
    if gcps and image.transform.is_identity:
        raster.gcps = gcps, gcp_crs or CRS()
    raster.update_tags(**{GRID_TAG: describe_grid(image)})
    return raster


def _build_cog_options(image: DatasetReader, **options: str) -> dict[str, str]:
    defaults = {"driver": "COG", "bigtiff": "IF_SAFER", "compress": "deflate", "level": "2"}
    if max(image.shape) <= _SMALL_BLOCK_SIDE:  # GDAL also compresses the padding of a block.
        defaults["blocksize"] = str(_SMALL_BLOCK_SIDE)
    return defaults | options
