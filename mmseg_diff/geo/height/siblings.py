"""The kind of DSM in a directory, for tiles that are too small to show it themselves."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from mmseg_diff.errors import InputError
from mmseg_diff.geo.height.raster import SURFACE_NAMES, HeightRaster
from mmseg_diff.geo.height.surface import has_ground_at_zero, sample_grid
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.urls import is_url

_MIN_FILE_COUNT, _MAX_FILE_COUNT = 6, 24


def detect_directory_kind(dsm: HeightRaster, height_scale: float) -> str | None:
    """Return the kind of the files beside ``dsm``, or None if they are too few or disagree."""
    if is_url(dsm.raster.name):
        return None
    path = Path(dsm.raster.name)
    return _detect_kind(
        path.parent,
        path.parent.stat().st_mtime_ns,
        path.suffix,
        dsm.raster.dtypes,
        height_scale / dsm.factor,
    )


@lru_cache(64)
def _detect_kind(
    directory: Path, modification_time: int, suffix: str, dtypes: tuple[str, ...], scale: float
) -> str | None:
    paths = sorted(path for path in directory.iterdir() if path.suffix == suffix)
    has_ground = []
    for path in paths[:: len(paths) // _MAX_FILE_COUNT + 1]:
        with suppress(InputError), open_raster(path) as raster:
            if raster.dtypes == dtypes:
                heights = sample_grid(
                    HeightRaster(path, raster, True, SURFACE_NAMES).replace_nodata(None).read,
                    raster.shape,
                )
                if not np.isnan(heights).all():
                    has_ground.append(has_ground_at_zero(heights, scale))
    if has_ground and np.mean(has_ground) > 0.6:
        return "above_ground"
    return "absolute" if len(has_ground) >= _MIN_FILE_COUNT and np.mean(has_ground) < 0.1 else None
