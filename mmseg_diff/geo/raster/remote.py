"""Detection of local files that would make GDAL use the network."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from xml.etree import ElementTree

from mmseg_diff.errors import FileError

_REMOTE_NAME = re.compile(
    r"/vsi(curl|s3|gs|az|adls|oss|swift|hdfs|webhdfs)|\b(https?|ftp):/"
    r'|(^|vrt://|[:"])(WMS|WMTS|WCS|IIP|AGS|EEDAI?|DAAS|PLMOSAIC|STACIT|STACTA|OGCAPI|NGW|PG|GTI):',
    re.IGNORECASE,
)
#: Service descriptions, and catalogues whose members cannot be listed without opening them.
_SERVICE_HEADER = re.compile(
    rb"<(GDAL_WMS|GDAL_WMTS|WCS_GDAL|(\w+:)?(WM[ST]_\w*)?Capabilities|TileMap|Services|kml"
    rb"|WMS_Tile_Service|GDALTileIndexDataset|CachedSource)|stac_version|gdal_streamed_alg",
    re.IGNORECASE,
)
_SIDECAR_SUFFIXES = (".ovr", ".msk")


def check_local_sources(path: str) -> None:
    """Raise a FileError if the raster at ``path``, or one that it refers to, is remote."""
    pending, visited = [path], set()
    for name in pending:
        if _REMOTE_NAME.search(name) and not os.path.isfile(name):
            raise _build_remote_error(path, name)
        if not os.path.isfile(name):  # GDAL's syntax may wrap a path, as vrt://a.tif?bands=1 does.
            pending += [part for part in re.split(r'vrt://|[":?]', name) if os.path.isfile(part)]
            continue
        if (real_path := os.path.realpath(name)) in visited:
            continue
        visited.add(real_path)
        with open(name, "rb") as file:
            header = file.read(4096).partition(b"\0")[0]
        if b"<VRTDataset" in header:
            pending += _list_vrt_sources(real_path, os.stat(name).st_mtime_ns)
        elif _SERVICE_HEADER.search(header) or name.lower().endswith((".gti.gpkg", ".gti.fgb")):
            raise _build_remote_error(path, "a web service or a tile catalogue")
        pending += filter(os.path.isfile, (name + suffix for suffix in _SIDECAR_SUFFIXES))
        if os.path.isfile(f"{name}.aux.xml"):
            pending += _list_xml_sources(f"{name}.aux.xml")


@lru_cache(maxsize=64)
def _list_vrt_sources(path: str, mtime_ns: int) -> list[str]:
    return list(_list_xml_sources(path))


def _list_xml_sources(path: str) -> Iterator[str]:
    """Yield the names that GDAL may open, as they are and relative to ``path``."""
    with open(path, encoding="utf-8", errors="surrogateescape") as file:
        text = file.read()
    try:
        names = [
            value
            for element in ElementTree.fromstring(text).iter()
            for key, value in [
                (f"{element.tag} {element.get('key')} {element.get('name')}", element.text),
                *element.items(),
            ]
            if value and re.search("filename|dataset|dempath|overview_file", key, re.IGNORECASE)
        ]
    except (ElementTree.ParseError, UnicodeError):  # GDAL's parser accepts more than XML.
        names = re.findall(r">([^<]+)<", text)
    for name in filter(None, map(str.strip, names)):
        yield name
        if os.path.isfile(sibling := os.path.join(os.path.dirname(path), name)):
            yield sibling


def _build_remote_error(path: str, source: str) -> FileError:
    source = re.sub(r"(?<=://)[^/]*@|\?.*", "", source)  # These may be credentials.
    return FileError(
        path,
        f"refers to {source}, and a file may refer to only local rasters. "
        "Pass the raster's URL itself, or make a local copy with gdal_translate.",
    )
