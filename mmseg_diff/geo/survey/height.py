"""Inference of the kind and scale of height from the training scenes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mmseg_diff.errors import FileError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.raster.windows import get_sample_windows
from mmseg_diff.geo.scene import SceneReader
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.sampling import (
    map_readable_items,
    round_value,
    sample_evenly_spaced_items,
)

_MAX_BUILDING_WIDTH_METRES = 100
_MAX_SCALE_ITERATIONS = 3


def survey_height(bands: Bands, scenes: Sequence[Scene], height: str) -> tuple[Bands, list[str]]:
    """Return ``bands`` with its height fields set, and a note on each."""
    scenes_with_dsm = [scene for scene in scenes if scene.dsm]
    if height == "none" or (height == "auto" and not scenes_with_dsm):
        reason = ", since no image has a DSM of its name in dsm/" * (height == "auto")
        return bands, [f"No heights are used{reason}."]
    if not scenes_with_dsm:
        raise FileError(scenes[0].image, "has no DSM. Put one of the same name in dsm/.")
    if pixel_metres := bands.pixel_metres:
        bands = replace(
            bands, ground_window=max(round(_MAX_BUILDING_WIDTH_METRES / pixel_metres), 96)
        )
    bands = _survey_dsms(bands, sample_evenly_spaced_items(scenes_with_dsm, 16), height)
    ground = "an estimated ground"
    if dtm_count := sum(scene.dtm is not None for scene in scenes_with_dsm):
        ground = "the DTM" + f" or else {ground}" * (dtm_count < len(scenes_with_dsm))
    description = f"elevations, less {ground}" if bands.height == "absolute" else "above ground"
    return bands, [f"Heights are {description}{', in metres' * bool(bands.height_unit)}."]


def _survey_dsms(bands: Bands, scenes: Sequence[Scene], height: str) -> Bands:
    def sample_dsm(scene: Scene) -> tuple[Scene, float | None, np.ndarray]:
        dsm = SceneReader(scene, replace(bands, height="above_ground")).dsm
        dsm.check_coverage()
        heights = dsm.surface.samples[dsm.sample_image_mask() & ~np.isnan(dsm.surface.samples)]
        return scene, dsm.unit, heights if heights.size else dsm.surface.valid_samples

    scenes, units, samples = zip(*map_readable_items(sample_dsm, scenes), strict=True)
    if all(units):
        bands = replace(bands, height_unit="m")
    # Height above ground has a mode at zero in most scenes. Elevations do only at sea level.
    relief = np.concatenate([heights - np.percentile(heights, 1) for heights in samples])
    zero_tolerance = 0.02 * np.percentile(relief, 99)
    is_zero_based = [(np.abs(heights) <= zero_tolerance).mean() > 0.05 for heights in samples]
    if height == "auto":
        height = "above_ground" if np.mean(is_zero_based) > 0.6 else "absolute"
    bands = replace(bands, height=height)
    # Until height_scale is known, the kind of a scene cannot be detected as it will be later.
    kinds = [
        "above_ground" if height == "above_ground" and zero_based else "absolute"
        for zero_based in is_zero_based
    ]
    if height == "above_ground" and not any(is_zero_based):
        kinds = ["absolute" if scene.dtm else height for scene in scenes]
    # The ground filter's tolerance is proportional to height_scale, so iterate until it is stable.
    for _ in range(_MAX_SCALE_ITERATIONS):
        previous_scale = bands.height_scale
        bands = _survey_height_scale(bands, list(zip(scenes, kinds, strict=True)))
        if "absolute" not in kinds or 0.4 < bands.height_scale / previous_scale < 2.5:
            break
    return bands


def _survey_height_scale(bands: Bands, scene_kinds: list[tuple[Scene, str]]) -> Bands:
    def sample_height_above_ground(scene_kind: tuple[Scene, str]) -> np.ndarray:
        scene, kind = scene_kind
        reader = SceneReader(scene, replace(bands, dsm_kind=kind))
        return np.concatenate(
            [reader.height.read(w) for w in get_sample_windows(reader.dsm.shape)], axis=None
        )

    high_percentile = np.percentile(
        np.concatenate(map_readable_items(sample_height_above_ground, scene_kinds)), 99
    )
    return (
        replace(bands, height_scale=round_value(high_percentile / 4))
        if high_percentile > 0.1
        else bands
    )
