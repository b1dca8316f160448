"""The unit of a height raster, and the factor that converts it to a model's unit."""

import math
import re

from rasterio.io import DatasetReader

from mmseg_diff.errors import ConfigError
from mmseg_diff.geo.bands import Bands

_FOOT = 0.3048
_UNIT_PATTERNS = {
    r"m|met(er|re)s?": 1.0,
    r"dm|decimet(er|re)s?": 0.1,
    r"cm|centimet(er|re)s?": 0.01,
    r"mm|millimet(er|re)s?": 0.001,
    r"km|kilomet(er|re)s?": 1000.0,
    r"(us|ussurvey|survey)(ft|foot|feet)|(ft|foot|feet)(us|ussurvey)": 1200 / 3937,
    r"(international|intl)?(ft|foot|feet)(international|intl)?": _FOOT,
    r"in|inch(es)?": 0.0254,
}
_DATUM_SUFFIX = r"(above.*|a?m?sl|agl|navd.*|ngvd.*)?"
_IMPERIAL_PIXEL_INCHES = (1, 2, 3, 4, 6, 9, 12, 18, 24, 36, 48)


def parse_unit(name: str | None) -> float | None:
    """Return the length in metres of the unit ``name``, or None if it is not a known length."""
    text = re.sub(r"[\W_]", "", (name or "").lower())
    for pattern, metres in _UNIT_PATTERNS.items():
        if re.fullmatch(f"({pattern}){_DATUM_SUFFIX}", text):
            return metres
    return None


def read_declared_unit(raster: DatasetReader, index: int) -> float | None:
    """Return the unit in metres of band ``index``, from the band, its tags or the vertical CRS."""
    tags = {key.lower(): value for key, value in (raster.tags() | raster.tags(index)).items()}
    for name in (raster.units[index - 1], tags.get("units"), tags.get("unit")):
        if metres := parse_unit(name):
            return metres
    if not raster.crs or not re.search(r"VERT_?C|\bup\b", raster.crs.wkt, re.IGNORECASE):
        return None
    definition = raster.crs.to_dict(projjson=True)
    for component in definition.get("components", [definition]):
        for axis in component.get("source_crs", component)["coordinate_system"]["axis"]:
            if axis["direction"] == "up":
                unit = axis["unit"]
                return parse_unit(unit) if isinstance(unit, str) else unit["conversion_factor"]
    return None


def infer_unit_from_crs(raster: DatasetReader) -> float | None:
    """Return the foot of a CRS in feet, which by convention is the unit of its heights too."""
    if raster.crs and raster.crs.is_projected and _is_foot(raster.crs.linear_units_factor[1]):
        return raster.crs.linear_units_factor[1]
    return None


def get_model_unit(bands: Bands) -> float | None:
    """Return ``bands.height_unit`` in metres, or None if the model does not record one."""
    metres = parse_unit(bands.height_unit)
    if bands.height_unit and not metres:
        raise ConfigError(
            "bands.height_unit", f"is {bands.height_unit!r}. Use m, dm, cm, mm, ft or None."
        )
    return metres


def compute_unit_factor(unit: float | None, bands: Bands) -> float:
    """Return the factor from heights in ``unit`` metres to the model's heights.

    A model that records no unit is assumed to take metres. The exception is one whose pixel size
    is a round number of inches: its survey was in feet, so feet are not converted.
    """
    if unit is None:
        return 1.0
    if model_unit := get_model_unit(bands):
        return unit / model_unit
    has_imperial_pixels = any(
        math.isclose(bands.pixel_metres or 0, 0.0254 * inches, rel_tol=1e-3)
        for inches in _IMPERIAL_PIXEL_INCHES
    )
    return 1.0 if has_imperial_pixels and _is_foot(unit) else unit


def _is_foot(unit: float) -> bool:
    return math.isclose(unit, _FOOT, rel_tol=1e-4)
