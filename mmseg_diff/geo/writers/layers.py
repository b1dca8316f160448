"""Writing batches of polygons as one layer, in any format of ``VECTOR_FORMATS``."""

import shutil
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.crs import CRS

from mmseg_diff.errors import FileError
from mmseg_diff.files import write_file_atomically
from mmseg_diff.geo.vector_files import alias_vector_path
from mmseg_diff.geo.writers.sidecars import write_file_record
from mmseg_diff.geo.writers.signatures import (
    SELF_DESCRIBING_SUFFIXES,
    format_signature,
    is_complete,
)
from mmseg_diff.geo.writers.vector_formats import (
    VectorFormat,
    get_vector_format,
    get_vector_suffix,
    list_side_files,
)
from mmseg_diff.imports import import_extra

type FeatureBatch = tuple[np.ndarray, Mapping[str, np.ndarray]]

_LAYER_NAME = "map"
_LINE_BASED_SUFFIXES = (".csv", ".gmt", ".mif", ".mid")
_TILE_DRIVERS = ("MBTiles", "PMTiles")
_MAX_TILE_ZOOM = "18"  # The coordinates have a resolution of 4 cm at the equator.


def write_layer(
    path: Path, batches: Iterable[FeatureBatch], crs: CRS | None, is_on_globe: bool, signature: str
) -> None:
    """Write atomically and verify the file, since GDAL may not report a full disk.

    Most drivers cannot append, so the batches go to a scratch GeoPackage, from which GDAL streams.

    Args:
        batches: At least one pair of WKB polygons and their fields. They may be empty.
        is_on_globe: Whether coordinates in ``crs`` convert to longitude and latitude.
    """
    pyogrio = import_extra("pyogrio", "vector")
    vector_format, suffix = get_vector_format(path), str(get_vector_suffix(path))
    if vector_format.needs_globe and not is_on_globe:
        raise FileError(
            path, "needs a map with a position on the globe. Use .gpkg, or georeference the image."
        )
    options = _build_write_options(vector_format, crs, is_on_globe, signature)
    with write_file_atomically(path) as temporary_path, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        # Drivers write a lower-case extension, whichever case the name has.
        written_path = temporary_path.with_name(path.name[: -len(suffix)] + suffix)
        try:
            with alias_vector_path(written_path) as alias:
                scratch_path = alias.parent / "scratch" / "layer.gpkg"
                scratch_path.parent.mkdir()
                count = _write_scratch_layer(scratch_path, batches, options["crs"])
                if not count and vector_format.driver in ("PDF", *_TILE_DRIVERS):
                    raise FileError(path, "cannot hold an empty layer of polygons. Use .gpkg.")
                _copy_layer(scratch_path, alias, options)
                shutil.rmtree(scratch_path.parent)
                is_verified = _verify_layer(alias, vector_format, count)
            written_path.replace(temporary_path)
            if not is_verified or (
                suffix in SELF_DESCRIBING_SUFFIXES and not is_complete(temporary_path)
            ):
                raise pyogrio.errors.DataSourceError("the file is truncated")
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
            raise FileError(
                path, f"could not be written ({error}). Check that its disk has free space."
            ) from error
        if suffix not in SELF_DESCRIBING_SUFFIXES:
            write_file_record(temporary_path, signature)
        _publish_side_files(temporary_path, path)


def _build_write_options(
    vector_format: VectorFormat, crs: CRS | None, is_on_globe: bool, signature: str
) -> dict[str, Any]:
    driver, layer_options = vector_format.driver, dict(vector_format.layer_options)
    if driver in ("GPKG", "GeoJSON"):
        layer_options["DESCRIPTION"] = format_signature(signature)
    if driver == "GeoJSON" and is_on_globe:
        layer_options.update(RFC7946="YES", COORDINATE_PRECISION="9")
    elif driver == "GeoJSON":
        crs = None
    return {
        "driver": driver,
        "crs": crs.to_wkt() if crs else None,
        "layer_options": layer_options,
        "dataset_options": {"MAXZOOM": _MAX_TILE_ZOOM} if driver in _TILE_DRIVERS else {},
    }


def _write_scratch_layer(path: Path, batches: Iterable[FeatureBatch], crs: str | None) -> int:
    """Return the number of features."""
    pyogrio, count = import_extra("pyogrio", "vector"), 0
    for polygons, fields in batches:
        pyogrio.raw.write(
            path,
            polygons,
            list(fields.values()),
            list(fields),
            layer=_LAYER_NAME,
            geometry_type="Polygon",
            crs=crs,
            append=path.exists(),
            layer_options={"SPATIAL_INDEX": "NO"},
        )
        count += len(polygons)
    return count


def _copy_layer(source: Path, target: Path, options: dict[str, Any]) -> None:
    pyogrio = import_extra("pyogrio", "vector")
    if options["driver"] == "DXF":
        # It has one attribute, the CAD layer, which the streaming interface cannot set.
        _, _, polygons, columns = pyogrio.raw.read(source)
        names = next((column for column in columns if column.dtype == object), columns[0])
        pyogrio.raw.write(
            target, polygons, [names.astype(str)], ["Layer"], geometry_type="Polygon", **options
        )
        return
    is_directory = options["driver"] == "OpenFileGDB"
    output_path = target.with_suffix("") if is_directory else target
    with pyogrio.raw.open_arrow(source, batch_size=1024) as (_, stream):
        pyogrio.raw.write_arrow(
            stream,
            output_path,
            _LAYER_NAME,
            geometry_name="geom",
            geometry_type="Polygon",
            **options,
        )
    if is_directory:
        shutil.make_archive(str(output_path), "zip", output_path.parent, output_path.name)
        shutil.rmtree(output_path)


def _verify_layer(path: Path, vector_format: VectorFormat, feature_count: int) -> bool:
    pyogrio = import_extra("pyogrio", "vector")
    if vector_format.driver == "GeoJSONSeq" and not feature_count:
        return True
    if vector_format.trailer:
        return _read_end(path).rstrip().endswith(vector_format.trailer)
    # GDAL reads a text file whose last line is cut off without an error.
    text_paths = [p for p in (path, *list_side_files(path)) if p.suffix in _LINE_BASED_SUFFIXES]
    if any(_read_end(text_path)[-1:] not in b"\n" for text_path in text_paths):
        return False
    if vector_format.driver in _TILE_DRIVERS:  # Features are cut at the borders of the tiles.
        return len(pyogrio.list_layers(path)) == 1
    if vector_format.driver == "GPKG":
        # SQLite rolls back a spatial index that does not fit, and leaves a valid file.
        info = pyogrio.read_info(path)
        return info["capabilities"]["fast_spatial_filter"] and info["features"] == feature_count
    if not feature_count:
        return path.stat().st_size > 0
    return np.isfinite(pyogrio.read_bounds(path)[1]).all(0).sum() == feature_count


def _read_end(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 64, 0))
        return file.read()


def _publish_side_files(temporary_path: Path, path: Path) -> None:
    """Delete the old main file first, so that an interruption cannot pair it with new files."""
    if side_paths := list_side_files(path):
        path.unlink(missing_ok=True)
    for source, target in zip(list_side_files(temporary_path), side_paths, strict=True):
        if source.exists():
            source.replace(target)
        else:
            target.unlink(missing_ok=True)
