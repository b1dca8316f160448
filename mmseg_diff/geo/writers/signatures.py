"""The signature in each output file, which identifies its inputs, and checks for truncation."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import rasterio
from rasterio.errors import RasterioIOError
from rasterio.io import DatasetReader, DatasetWriter
from rasterio.windows import Window

from mmseg_diff.geo.writers.pictures import is_own_picture
from mmseg_diff.geo.writers.sidecars import matches_file_record, read_recorded_signature
from mmseg_diff.geo.writers.vector_formats import get_vector_suffix

SIGNATURE_TAG = "MMSEG_DIFF_SIGNATURE"
GRID_TAG = "MMSEG_DIFF_GRID"
# The other vector formats have their signature in a sidecar file.
SELF_DESCRIBING_SUFFIXES = (".gpkg", ".geojson", ".json")

# A TIFF stores the names of up to 255 classes before the signature.
_HEADER_BYTES = 1 << 16
# The directory entry of a 16-bit ColorMap, which also precedes it, and that table's size.
_WIDE_COLOUR_MAP_ENTRY, _WIDE_COLOUR_MAP_BYTES = b"\x40\x01\x03\x00\x00\x00\x03\x00", 6 << 16
# GDAL writes XML in a TIFF and a text chunk in a PNG. Other formats hold ``format_signature``.
_SIGNATURE_PATTERN = re.compile(SIGNATURE_TAG.encode() + rb'(?:">|\x00|=)([\w-]+)')
_TRAILERS = {".png": b"IEND\xaeB`\x82", ".jpg": b"\xff\xd9"}
_GEOJSON_TRAILER = re.compile(rb"\}\s*\]\s*\}\s*\Z|\[\s*\]\s*\}\s*\Z")


def format_signature(signature: str) -> str:
    """Return the text for a format that has a description field and no tags."""
    return f"{SIGNATURE_TAG}={signature};"


def build_signature_tags(signature: str) -> dict[str, str]:
    """The semicolon separates the value from the checksum that follows it in a PNG."""
    return {SIGNATURE_TAG: f"{signature};"}


def read_signature(path: Path) -> str | None:
    """Return the signature in the file's header, or None if ``predict`` did not write the file."""
    if _has_file_record(path):
        return read_recorded_signature(path)
    if path.suffix.lower() == ".gpkg":
        header = str(_query_geopackage(path, "SELECT description FROM gpkg_contents")).encode()
    else:
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
            if _WIDE_COLOUR_MAP_ENTRY in header:
                header += file.read(_WIDE_COLOUR_MAP_BYTES)
    match = _SIGNATURE_PATTERN.search(header)
    return match[1].decode() if match else None


def _has_file_record(path: Path) -> bool:
    return get_vector_suffix(path) not in (None, *SELF_DESCRIBING_SUFFIXES)


def describe_grid(raster: DatasetReader | DatasetWriter) -> str:
    """Return the value of ``GRID_TAG``, which reveals a cropped copy or a PNG's lost sidecar."""
    suffix = "" if raster.transform.is_identity else " georeferenced"
    return f"{raster.width}x{raster.height} px{suffix}"


def is_complete(path: Path) -> bool:
    """Return whether the file has all of its data. Of a raster or GeoJSON, the end is read."""
    if _has_file_record(path):
        return matches_file_record(path)
    suffix = path.suffix.lower()
    if suffix == ".gpkg":
        return _query_geopackage(path, "PRAGMA quick_check") == [("ok",)]
    if suffix in (".tif", ".tiff"):
        return _is_complete_raster(path)
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 64, 0))
        trailer = file.read()
    if suffix in (".geojson", ".json"):
        return bool(_GEOJSON_TRAILER.search(trailer))
    return trailer.endswith(_TRAILERS[suffix]) and _is_complete_raster(path)


def _is_complete_raster(path: Path) -> bool:
    """The last block of the last band is at the end of a COG. A preview has no ``GRID_TAG``."""
    try:
        with rasterio.open(path.absolute()) as raster:
            if raster.driver == "GTiff":
                raster.read(raster.count, window=Window(raster.width - 1, raster.height - 1, 1, 1))
            return describe_grid(raster).startswith(raster.tags().get(GRID_TAG, ""))
    except RasterioIOError:
        return False


def _query_geopackage(path: Path, query: str) -> list[tuple]:
    """Return the rows, or none if the file is damaged. ``immutable`` creates no journal files."""
    try:
        uri = f"{path.absolute().as_uri()}?immutable=1"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            return database.execute(query).fetchall()
    except sqlite3.DatabaseError:
        return []


def is_earlier_output(path: Path) -> bool:
    """A preview from release 0.2 has no mark, and is identified by the map beside it."""
    try:
        if is_own_picture(path, "") or read_signature(path):
            return True
        stem = str(path).removesuffix("_preview.png")
        map_paths = (Path(stem + suffix) for suffix in (".tif", ".png") if stem != str(path))
        return any(map_path.exists() and read_signature(map_path) for map_path in map_paths)
    except OSError:  # The scene's reader reports the error.
        return False
