"""A digest of a data set's content, which survives moving or copying its files."""

import zlib
from typing import Any

from mmseg_diff.datasets.base import SceneDataset
from mmseg_diff.geo.raster.io import read_bands
from mmseg_diff.geo.raster.windows import get_sample_windows
from mmseg_diff.geo.survey.sampling import sample_evenly_spaced_items

_SAMPLED_SCENE_COUNT = 8


def compute_data_digest(dataset: Any) -> int | None:
    """Hash every scene's name and region, and a window of stored values from a few scenes."""
    if not isinstance(dataset, SceneDataset):
        return None
    scenes = dataset.scenes + dataset.unlabelled_scenes
    digest = zlib.crc32(ascii([(scene.name, scene.region) for scene in scenes]).encode())
    for scene in sample_evenly_spaced_items(dataset.scenes, _SAMPLED_SCENE_COUNT):
        reader = dataset.readers[scene]
        windows = get_sample_windows(reader.image.raster.shape, 3)
        window = windows[len(windows) // 2]
        digest = zlib.crc32(read_bands(reader.image.raster, 1, window=window).tobytes(), digest)
        if reader.legend:
            digest = zlib.crc32(reader.labels.read(window).tobytes(), digest)
    return digest
