"""The class names that a raster gives to its own values."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from mmseg_diff.geo.labels.polygons import is_vector_file
from mmseg_diff.geo.legend import Legend, is_ignored_name
from mmseg_diff.geo.palette import build_default_palette
from mmseg_diff.geo.raster.io import open_raster, read_colour_table

_CLASS_TAG = re.compile(r"CLASS_(-?\d+)")


def read_declared_legend(path: Path) -> Legend | None:
    """Read the ``CLASS_<value>`` tags of a raster, or else its GDAL category names."""
    if is_vector_file(path):
        return None
    with open_raster(path) as raster:
        if raster.count > 1:
            return None
        tags, colours, nodata = raster.tags(), read_colour_table(raster), raster.nodata
    names = {int(m[1]): name for key, name in tags.items() if (m := _CLASS_TAG.fullmatch(key))}
    if not (is_tagged := bool(names)):
        names = _read_category_names(path)
    values_by_name: dict[str, list[int]] = defaultdict(list)
    ignored_values = []
    for value, name in sorted(names.items()):
        if value == nodata or (not is_tagged and is_ignored_name(name)):
            ignored_values.append(value)
        else:
            values_by_name[name].append(value)
    if len(values_by_name) < 2:
        return None
    classes, groups = list(values_by_name), list(values_by_name.values())
    values = [group[0] for group in groups]
    palette = build_default_palette(classes)
    if colours is not None and all(0 <= value < len(colours) for value in values):
        palette = tuple(map(tuple, colours[values, :3].tolist()))
    aliases = [(value, index) for index, group in enumerate(groups) for value in group[1:]]
    return Legend(classes, palette, values, ignored_values, aliases=aliases)


def _read_category_names(path: Path) -> dict[int, str]:
    """rasterio does not expose the names, so they are read from the ``.aux.xml`` file."""
    with suppress(OSError, ElementTree.ParseError):
        categories = ElementTree.parse(f"{path}.aux.xml").iterfind(".//CategoryNames/Category")
        names = ((category.text or "").strip() for category in categories)
        return {value: name for value, name in enumerate(names) if name}
    return {}
