"""The band order and height unit of data for which a config states neither."""

from contextlib import suppress
from dataclasses import replace
from math import isclose

from mmseg_diff.errors import InputError
from mmseg_diff.geo.band_order import RGB_NAMES, read_band_names
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.height.units import parse_unit, read_declared_unit
from mmseg_diff.geo.image import ImageReader
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.scene_files import Scene

_UNIT_NAMES = ("dm", "cm", "mm", "ft")


def adopt_stored_encoding(bands: Bands, scene: Scene) -> Bands:
    """Return ``bands`` with the band names and height unit that the files of ``scene`` declare.

    A config of release 0.2, or one written by hand, describes its files as they are stored.
    """
    with suppress(InputError):  # The audit reports unreadable files.
        image = ImageReader(scene.image, bands.optical)
        for names in read_band_names(image.raster, image.indexes)[:1]:
            if names != RGB_NAMES and len(names) == bands.optical:
                bands = replace(bands, names=bands.names or names)
        if bands.height and scene.dsm and not bands.height_unit:
            unit = read_declared_unit(open_raster(scene.dsm), 1) or 1
            matches = (n for n in _UNIT_NAMES if isclose(parse_unit(n) or 0, unit, rel_tol=1e-4))
            bands = replace(bands, height_unit=next(matches, None))
    return bands
