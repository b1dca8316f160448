"""The teachers' labels as maps in the work directory, which all ranks and workers read."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
from mmengine.dist import barrier, broadcast_object_list
from mmengine.logging import print_log

from mmseg_diff.datasets.base import SceneDataset
from mmseg_diff.engine.teaching.blocks import Block, log_progress
from mmseg_diff.engine.teaching.pseudo_labels import write_pseudo_labels
from mmseg_diff.engine.teaching.teachers import Teacher
from mmseg_diff.geo.raster.sources import compute_fingerprint
from mmseg_diff.geo.scene_files import Scene


@dataclass(frozen=True)
class LabellingJob:
    """Labels ``blocks``, unless an earlier run did so with the same files and teachers.

    Attributes:
        teacher_state, checkpoint: What the teachers depend on, as plain data and as a file.
    """

    split: str
    dataset: SceneDataset
    blocks: Sequence[Block]
    build_teachers: Callable[[], list[Teacher]]
    teacher_state: object
    checkpoint: str | None
    label_weight: float = 1.0
    min_confidence: float = 0.0

    def run(self, work_dir: Path, device: torch.device) -> dict[Scene, Path]:
        """Return each scene's map. There are none if no teacher could be built."""
        scenes = dict.fromkeys(block.scene for block in self.blocks)
        windows = [(block.scene.name, block.window) for block in self.blocks]
        files = [self.checkpoint, *(path for scene in scenes for path in scene.paths)]
        fingerprints = [
            compute_fingerprint([self.teacher_state, self.dataset.inputs, windows], files)
        ]
        broadcast_object_list(fingerprints)
        directory = work_dir / "pseudo_labels" / f"{self.split}-{fingerprints[0]}"
        paths = {scene: directory / f"{scene.name}.tif" for scene in scenes}
        # Each node writes for itself, since nodes need not share a work directory.
        is_first_on_node = int(os.environ.get("LOCAL_RANK", 0)) == 0
        if is_first_on_node and not all(map(Path.exists, paths.values())):
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.manual_seed(0)
                self._write_maps(paths)
            for other_directory in directory.parent.glob(f"{self.split}-{'[0-9a-f]' * 12}"):
                if other_directory != directory:
                    shutil.rmtree(other_directory, ignore_errors=True)
        barrier()
        if not all(map(Path.exists, paths.values())):
            return {}
        print_log(f"Training with the teacher's labels in {directory}.", "current")
        return paths

    def _write_maps(self, paths: dict[Scene, Path]) -> None:
        if not (teachers := self.build_teachers()):
            return
        blocks = sorted(self.blocks, key=lambda block: block.scene.name)
        progress = log_progress(blocks, "The teacher is labelling")
        for scene, scene_blocks in groupby(progress, lambda block: block.scene):
            reader = self.dataset.readers[scene]
            write_pseudo_labels(
                paths[scene], reader, scene_blocks, teachers, self.label_weight, self.min_confidence
            )
