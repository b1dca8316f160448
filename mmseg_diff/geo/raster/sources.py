"""The source files of an input, for overwrite protection and change detection."""

import hashlib
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
from rasterio.io import DatasetReader

from mmseg_diff.errors import InputError
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.urls import RemotePath

# A GIS writes these when it only displays a raster.
_CACHE_SUFFIXES = (".aux.xml", ".ovr")
_NON_RASTER_SUFFIXES = (".geojson", ".json", ".csv", ".txt", ".py", ".pth")


def list_source_files(paths: Iterable[Path | str | None]) -> list[Path]:
    """The files that exist, with their world files, VRT members and shapefile parts."""
    return list(_describe_source_files(paths))


def compute_fingerprint(
    settings: object, paths: Iterable[Path | str | None], open_rasters: Iterable[DatasetReader] = ()
) -> str:
    """A digest that changes with the settings, or with a file's path, size, mtime or metadata.

    Args:
        open_rasters: Files among ``paths`` that need not be opened again.
    """
    paths = list(paths)
    file_states: list[object] = [
        (str(path), (stat := path.stat()).st_size, stat.st_mtime_ns, metadata)
        for path, metadata in _describe_source_files(paths, open_rasters).items()
    ]
    file_states += [_describe_url(path) for path in paths if isinstance(path, RemotePath)]
    return hashlib.sha256(ascii([settings, file_states]).encode()).hexdigest()[:12]


def _describe_url(path: RemotePath) -> list[object]:
    """GDAL reports no modification time, but new pixels move the end of a compressed TIFF."""
    with open_raster(path) as raster:
        row, column = (np.array(raster.shape) - 1) // raster.block_shapes[0]
        last_block = [
            raster.get_tag_item(f"BLOCK_{item}_{column}_{row}", "TIFF", raster.count)
            for item in ("OFFSET", "SIZE")
        ]
        return [str(path), raster.shape, last_block, _read_metadata(raster)]


def _describe_source_files(
    paths: Iterable[Path | str | None], open_rasters: Iterable[DatasetReader] = ()
) -> dict[Path, object]:
    """Map each source file to its metadata, which is None unless it is opened as a raster."""
    files: dict[Path, object] = {}
    rasters = {Path(raster.name): nullcontext(raster) for raster in open_rasters}
    pending = [(Path(path), True) for path in paths if path]
    for path, is_explicit in pending:
        real_path, suffix = path.resolve(), path.suffix.lower()
        if real_path in files or not path.is_file() or path.name.endswith(_CACHE_SUFFIXES):
            continue
        files[real_path] = None
        if suffix == ".shp":
            pending += [
                (path.with_suffix(sidecar_suffix), False) for sidecar_suffix in (".dbf", ".prj")
            ]
        elif suffix == ".vrt" or (is_explicit and suffix not in _NON_RASTER_SUFFIXES):
            # The reader reports an error.
            with suppress(InputError), rasters.get(path) or open_raster(path) as raster:
                pending += [(Path(name), False) for name in raster.files]
                files[real_path] = _read_metadata(raster)
    return files


def _read_metadata(raster: DatasetReader) -> list[object]:
    """Return what an ``.aux.xml`` file can override, which excludes its cached statistics."""
    points, points_crs = raster.gcps
    return [
        [crs and crs.to_wkt() for crs in (raster.crs, points_crs)],
        tuple(raster.transform),
        [(point.row, point.col, point.x, point.y) for point in points],
        raster.tags(ns="RPC"),
        [raster.nodatavals, raster.scales, raster.offsets, raster.units, raster.descriptions],
        [colour.name for colour in raster.colorinterp],
    ]
