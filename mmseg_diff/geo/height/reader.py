"""A scene's height channel."""

from pathlib import Path

import numpy as np
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.height.above_ground import read_filled
from mmseg_diff.geo.height.dsm import DsmReader
from mmseg_diff.geo.raster.georeference import is_georeferenced
from mmseg_diff.geo.scene_files import Scene


def get_dsm_path(scene: Scene, bands: Bands) -> Path:
    if scene.dsm is None:
        raise FileError(
            scene.image,
            "has no DSM, and the model needs heights. Put one of the same name in a dsm "
            "directory beside the image's own, or in the one given to predict --dsm."
            + " predict --dsm none maps from the image alone."
            * bands.height_optional,
        )
    return scene.dsm


class HeightReader:
    """Reads windows of height above ground on the grid of ``image``."""

    def __init__(self, scene: Scene, image: DatasetReader, bands: Bands) -> None:
        self._is_optional = bands.height_optional
        path = get_dsm_path(scene, bands)
        self.dsm = DsmReader(path, scene, image, bands)
        if scene.shared_dsm and not (is_georeferenced(image) and is_georeferenced(self.dsm.raster)):
            raise FileError(
                path,
                f"can serve several images, such as {scene.image}, only if all have a "
                "georeference. Give each image a DSM of its own name.",
            )

    def read(self, window: Window) -> np.ndarray:
        if self.dsm.is_placeholder:
            return np.full((window.height, window.width), np.nan, np.float32)
        return read_filled(self.dsm.read_above_ground, self.dsm.shape, window, self._is_optional)
