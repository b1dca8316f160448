"""Opening and reading rasters, with errors that name the file."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import ColorInterp
from rasterio.errors import NotGeoreferencedWarning, RasterioIOError
from rasterio.io import DatasetReader

from mmseg_diff.errors import FileError
from mmseg_diff.geo.raster.georeference import is_georeferenced
from mmseg_diff.geo.raster.orientation import UprightRaster, read_orientation
from mmseg_diff.geo.raster.remote import check_local_sources
from mmseg_diff.geo.raster.urls import RemotePath, is_url, open_url, redact_credentials
from mmseg_diff.geo.raster.windows import get_sample_windows
from mmseg_diff.limits import MAX_BANDS, MAX_RASTER_SIDE

RASTER_SUFFIXES = (
    *(".tif", ".tiff", ".png", ".jpg", ".jpeg", ".jp2", ".vrt", ".img", ".bmp"),
    *(".gtif", ".gtiff", ".btf", ".jfif", ".j2k", ".webp", ".gif", ".ppm", ".pgm"),
    *(".bsq", ".bil", ".bip", ".dat", ".flt", ".ers", ".pix", ".sdat", ".ntf", ".nitf"),
    *(".asc", ".nc", ".grd", ".dem", ".hgt", ".dt0", ".dt1", ".dt2"),
)

# Images without a georeference are valid. A filter around each call would not be thread-safe.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


def open_raster(path: str | Path, image: DatasetReader | None = None) -> DatasetReader:
    """Open a file or a ``RemotePath``. A file without a georeference follows its EXIF orientation.

    Args:
        image: The image that the raster annotates. A raster that has the image's stored size,
            and not its upright size, is rotated with it.
    """
    raster = open_url(path) if isinstance(path, RemotePath) else _open_file(path)
    if not raster.count and raster.subdatasets:
        raise FileError(
            path,
            f"contains several rasters, such as {raster.subdatasets[0]}. Stack those that you "
            "need with gdalbuildvrt -separate.",
        )
    if max(raster.shape) > MAX_RASTER_SIDE or not 0 < raster.count <= MAX_BANDS:
        raise FileError(
            path,
            f"has {raster.count} bands of {format_size(raster)}. The limits are 1 to "
            f"{MAX_BANDS} bands and {MAX_RASTER_SIDE:,} px per side: split it with gdal_translate.",
        )
    # A georeference describes the stored pixels.
    if is_georeferenced(raster) or isinstance(path, RemotePath):
        return raster
    orientation = read_orientation(raster)
    if orientation == 1 and isinstance(image, UprightRaster):
        is_stored_size = raster.shape == image.stored.shape != image.shape
        orientation = image.orientation if is_stored_size else 1
    return raster if orientation == 1 else UprightRaster(raster, orientation)


def _open_file(path: str | Path) -> DatasetReader:
    if not Path(path).is_file():
        raise FileError(path, "is not a file. Check the path.")
    # rasterio and GDAL parse a prefix such as "zip:" in a relative path.
    name = str(Path(path).absolute() if ":" in Path(path).parts[0] else Path(path))
    try:
        check_local_sources(name)
        return rasterio.open(name)
    except OSError as error:
        cause = "is empty" if Path(path).stat().st_size == 0 else f"is not a raster ({error})"
        raise FileError(path, f"{cause}. Copy or export it again.") from error


def read_bands(
    raster: DatasetReader, indexes: int | list[int] | None = None, **options: Any
) -> np.ndarray:
    """Read the bands at ``indexes``, by default all, and raise a FileError if that fails."""
    try:
        if not isinstance(indexes, int) and len(set(raster.dtypes)) > 1:  # A VRT may mix types.
            return np.stack([raster.read(index, **options) for index in indexes or raster.indexes])
        return raster.read(indexes, **options)
    except RasterioIOError as error:
        if is_url(raster.name):
            cause = redact_credentials(str(error.__cause__ or error))
            reason = f"could not be read ({cause}). Check the connection and the file."
            raise FileError(raster.name, reason) from None
        raise FileError(
            raster.name,
            f"is truncated or damaged ({error.__cause__ or error}). Copy or export it again.",
        ) from error


def sample_band(raster: DatasetReader, index: int) -> np.ndarray:
    """Return the flattened values of band ``index`` in evenly spaced windows."""
    windows = get_sample_windows(raster.shape)
    return np.concatenate([read_bands(raster, index, window=w) for w in windows], axis=None)


def has_lossy_compression(raster: DatasetReader) -> bool:
    structure = raster.tags(ns="IMAGE_STRUCTURE")
    if structure.get("COMPRESSION_REVERSIBILITY", "").startswith("LOSSLESS"):
        return False
    return raster.driver in ("JPEG", "WEBP", "JP2OpenJPEG") or any(
        name in structure.get("COMPRESSION", "") for name in ("JPEG", "WEBP", "JXL")
    )


def format_size(raster: DatasetReader) -> str:
    return f"{raster.width} x {raster.height} px"


def read_colour_table(raster: DatasetReader) -> np.ndarray | None:
    """The (N, 4) RGBA table of a paletted raster."""
    if raster.colorinterp[0] != ColorInterp.palette:
        return None
    entries = raster.colormap(1)
    table = np.zeros((max(256, len(entries)), 4), np.uint8)
    table[: len(entries)] = [entries[index] for index in range(len(entries))]
    return table
