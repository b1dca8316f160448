"""The file formats in which GDAL writes polygons, by extension."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmseg_diff.errors import FileError


@dataclass(frozen=True)
class VectorFormat:
    """How to write and verify a format.

    Attributes:
        side_suffixes: The extensions of the files that belong to the main file. They include the
            indexes that a GIS adds, which would be outdated beside a new main file.
        needs_globe: The format holds only longitude and latitude, or web tiles.
        trailer: How a complete file ends. Without one, it is verified by reading its features.
    """

    driver: str
    side_suffixes: tuple[str, ...] = ()
    layer_options: Mapping[str, str] = field(default_factory=dict)
    needs_globe: bool = False
    trailer: bytes = b""


_GEOPACKAGE, _GEOJSON = VectorFormat("GPKG"), VectorFormat("GeoJSON", trailer=b"]\n}")
_SHAPEFILE = VectorFormat("ESRI Shapefile", layer_options={"ENCODING": "UTF-8"})
_SEQUENCE = VectorFormat(
    "GeoJSONSeq", layer_options={"COORDINATE_PRECISION": "9"}, needs_globe=True, trailer=b"] } }"
)
_MAPINFO = VectorFormat("MapInfo File", layer_options={"ENCODING": "UTF-8"})
_SQLITE = VectorFormat("SQLite", layer_options={"LAUNDER": "NO"})

VECTOR_FORMATS = {
    ".gpkg": _GEOPACKAGE,
    ".geojson": _GEOJSON,
    ".shp": replace(
        _SHAPEFILE, side_suffixes=(".shx", ".dbf", ".prj", ".cpg", ".qix", ".sbn", ".sbx", ".qpj")
    ),
    ".fgb": VectorFormat("FlatGeobuf"),
    ".kml": VectorFormat("KML", needs_globe=True, trailer=b"</kml>"),
    ".kmz": VectorFormat("LIBKML", needs_globe=True),
    ".gml": VectorFormat("GML", (".xsd", ".gfs"), trailer=b"FeatureCollection>"),
    # The .prj that GDAL adds is discarded, since a Shapefile of the same name has one too.
    ".csv": VectorFormat("CSV", (".csvt",), {"GEOMETRY": "AS_WKT", "CREATE_CSVT": "YES"}),
    ".json": _GEOJSON,
    ".geojsonl": _SEQUENCE,
    ".geojsons": _SEQUENCE,
    ".shp.zip": _SHAPEFILE,
    ".shz": _SHAPEFILE,
    ".gpkg.zip": _GEOPACKAGE,
    ".gdb.zip": VectorFormat("OpenFileGDB"),
    ".sqlite": _SQLITE,
    ".db": _SQLITE,
    ".tab": replace(_MAPINFO, side_suffixes=(".map", ".dat", ".id", ".ind")),
    ".mif": replace(_MAPINFO, side_suffixes=(".mid",)),
    ".dxf": VectorFormat("DXF", trailer=b"EOF"),
    ".gmt": VectorFormat("OGR_GMT"),
    ".jml": VectorFormat("JML", trailer=b"</JCSDataFile>"),
    ".sql": VectorFormat("PGDUMP", layer_options={"DROP_TABLE": "OFF"}, trailer=b"COMMIT;"),
    ".pdf": VectorFormat("PDF", trailer=b"%%EOF"),
    ".mbtiles": VectorFormat("MBTiles", needs_globe=True),
    ".pmtiles": VectorFormat("PMTiles", needs_globe=True),
}


def get_vector_suffix(path: Path) -> str | None:
    """Return the key of ``VECTOR_FORMATS`` in which the name of ``path`` ends, in any case."""
    return next((suffix for suffix in VECTOR_FORMATS if path.name.lower().endswith(suffix)), None)


def get_vector_format(path: Path) -> VectorFormat:
    if suffix := get_vector_suffix(path):
        return VECTOR_FORMATS[suffix]
    if path.suffix.lower() == ".gdb":
        raise FileError(path, "would be a directory. End its name in .gdb.zip, and unzip it.")
    raise FileError(
        path,
        f"has the wrong extension for polygons. End its name in one of "
        f"{', '.join(VECTOR_FORMATS)}. If it is meant as a directory, create it first.",
    )


def is_vector_file_path(path: Path) -> bool:
    """Return whether an output ``path`` names a file of polygons, and not a directory of them.

    A new path whose extension has a digit, such as ``maps.v2``, is a directory. Any other
    extension that is not a format raises a FileError, and so does an existing file with one.
    """
    if path.is_dir() and path.suffix.lower() != ".gdb":
        return False
    return (path.suffix[1:].isalpha() or path.exists()) and bool(get_vector_format(path))


def list_side_files(path: Path) -> list[Path]:
    """List the other files that writing ``path`` replaces or deletes, such as a ``.dbf``."""
    suffix = get_vector_suffix(path)
    return [path.with_suffix(s) for s in VECTOR_FORMATS[suffix].side_suffixes] if suffix else []
