"""The signature of a job, which changes with its settings and its input files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rasterio.io import DatasetReader

from mmseg_diff.geo.raster.sources import compute_fingerprint
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.mapping.guidance_files import GuidanceFiles
from mmseg_diff.mapping.plan import Job


class JobSignatures:
    """Fingerprints each file once, since scenes share height files."""

    def __init__(self, settings: Any, guidance: GuidanceFiles) -> None:
        self._settings, self._guidance = settings, guidance
        self._scene_fingerprints: dict[Scene, str] = {}
        self._file_fingerprints: dict[Path | None, str] = {}

    def compute_signature(self, job: Job, open_rasters: Sequence[DatasetReader] = ()) -> str:
        """That of a tile omits its neighbours, so that adding a tile keeps the finished maps."""
        signatures = [self._fingerprint_scene(scene, open_rasters) for scene in job.list_scenes()]
        is_single = len(signatures) == 1 and not job.tiles
        return signatures[0] if is_single else compute_fingerprint(signatures, [])

    def _fingerprint_scene(self, scene: Scene, open_rasters: Sequence[DatasetReader]) -> str:
        if scene not in self._scene_fingerprints:
            heights = [self._fingerprint_file(p, open_rasters) for p in (scene.dsm, scene.dtm)]
            inputs = [self._settings, heights, self._guidance.compute_fingerprint(scene)]
            fingerprint = compute_fingerprint(inputs, [scene.image], open_rasters)
            self._scene_fingerprints[scene] = fingerprint
        return self._scene_fingerprints[scene]

    def _fingerprint_file(self, path: Path | None, open_rasters: Sequence[DatasetReader]) -> str:
        if path not in self._file_fingerprints:
            self._file_fingerprints[path] = compute_fingerprint(None, [path], open_rasters)
        return self._file_fingerprints[path]
