"""Virtual mosaics of single-band tiles."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import gettempdir
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from mmseg_diff.errors import FileError
from mmseg_diff.files import write_file_atomically
from mmseg_diff.geo.raster.io import open_raster


def build_mosaic(tiles: Sequence[Path]) -> Path:
    """Return the path of a VRT of ``tiles`` in the cache directory, and write it if necessary."""
    text = tostring(_build_vrt(tiles))
    # A reader compares a DSM with the files beside it, so each source directory has its own.
    contents = (os.fsencode(tiles[0].parent.absolute()), text)
    name = "mosaics-{}/{}.vrt".format(*(hashlib.sha256(c).hexdigest()[:24] for c in contents))
    cache_root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    for path in (cache_root / "mmseg_diff" / name, Path(gettempdir(), f"mmseg_diff-{name}")):
        with suppress(OSError):  # A container's home directory may be read-only.
            if not (path.is_file() and path.read_bytes() == text):
                with write_file_atomically(path) as temporary_path:
                    temporary_path.write_bytes(text)
                    os.utime(temporary_path, (0, 0))  # A rewrite keeps its fingerprint.
            return path
    raise FileError(cache_root, "is not writable. Set XDG_CACHE_HOME to a directory that is.")


def _build_vrt(tiles: Sequence[Path]) -> Element:
    bounds, shapes, resolutions, encodings = [], [], [], []
    for tile in tiles:
        with open_raster(tile) as raster:
            grid = raster.transform
            bounds.append(raster.bounds)
            shapes.append(raster.shape)
            resolutions.append(raster.res)
            encodings.append(
                (raster.crs, raster.scales[0], raster.offsets[0], raster.units[0], raster.nodata)
            )
        if grid.b or grid.d or grid.e > 0 or encodings[-1][:4] != encodings[0][:4]:
            raise FileError(
                tile,
                f"is one of {len(tiles)} tiles over one image, but they are not all north-up with "
                "one CRS, scale and unit. Merge them into one file with gdalwarp.",
            )
    crs, scale, offset, unit, nodata = encodings[0]
    x_size, y_size = min(resolutions)
    west, north = min(box.left for box in bounds), max(box.top for box in bounds)
    root = Element(
        "VRTDataset",
        rasterXSize=str(round((max(box.right for box in bounds) - west) / x_size)),
        rasterYSize=str(round((north - min(box.bottom for box in bounds)) / y_size)),
    )
    _add_children(root, SRS=crs and crs.to_wkt())
    _add_children(root, GeoTransform=f"{west}, {x_size}, 0, {north}, 0, {-y_size}")
    band = SubElement(root, "VRTRasterBand", dataType="Float32", band="1")
    # Zero stays the nodata value, since a reader of heights above ground takes it for the ground.
    _add_children(band, NoDataValue=0 if nodata == 0 else "nan")
    _add_children(band, Scale=scale, Offset=offset, UnitType=unit)
    for tile, box, (height, width) in zip(tiles, bounds, shapes, strict=True):
        source = SubElement(band, "ComplexSource")
        _add_children(source, SourceFilename=tile.absolute(), SourceBand=1, UseMaskBand="true")
        SubElement(source, "SrcRect", xOff="0", yOff="0", xSize=str(width), ySize=str(height))
        SubElement(
            source,
            "DstRect",
            xOff=f"{(box.left - west) / x_size:.3f}",
            yOff=f"{(north - box.top) / y_size:.3f}",
            xSize=f"{(box.right - box.left) / x_size:.3f}",
            ySize=f"{(box.top - box.bottom) / y_size:.3f}",
        )
    return root


def _add_children(parent: Element, **values: Any) -> None:
    for tag, value in values.items():
        if value is not None:
            SubElement(parent, tag).text = str(value)
