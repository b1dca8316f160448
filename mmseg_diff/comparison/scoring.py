"""Scoring every run's saved predictions against one reading of the labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_diff.comparison.configs import ComparedConfig
from mmseg_diff.evaluation.scores import (
    compute_confusion_matrix,
    compute_scores,
    count_boundary_pixels,
)
from mmseg_diff.evaluation.significance import MiouDifference, compute_paired_difference
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.raster.io import open_raster, read_bands
from mmseg_diff.geo.raster.windows import iterate_blocks
from mmseg_diff.geo.scene_files import Scene

_MIN_SCENE_COUNT, _BLOCK_SIZE = 10, 512


@dataclass
class ConfigScores:
    """A config's scores by seed, confusion matrices by unit, and mIoU difference to the best."""

    config: ComparedConfig
    seeds: list[dict[str, Any]]
    confusions: np.ndarray
    difference: MiouDifference | None = None

    @property
    def miou(self) -> float:
        return float(np.mean([scores["mIoU"] or 0 for scores in self.seeds]))


def read_prediction(run: Path, scene: Scene) -> np.ndarray:
    with open_raster(run / "predictions" / f"{scene.name}.png") as raster:
        return read_bands(raster, 1)


def rank_configs(compared_configs: Sequence[ComparedConfig]) -> tuple[list[ConfigScores], str]:
    """Return the scores, best first, and a description of the significance test's units."""
    dataset = compared_configs[0].test_data
    classes, excluded = dataset.metainfo["classes"], dataset.metainfo["excluded"]
    runs = [run for compared_config in compared_configs for run in compared_config.runs]
    by_scene = len(dataset.scenes) >= _MIN_SCENE_COUNT
    confusions: dict[Path, list[np.ndarray]] = {run: [] for run in runs}
    boundaries = {run: np.zeros((2, len(classes)), np.int64) for run in runs}
    for scene in dataset.scenes:
        reader = dataset.readers[scene]
        ground_truth = np.where(
            (labels := reader.labels.read(reader.region)) < len(classes), labels, IGNORE
        )
        predictions = {run: read_prediction(run, scene) for run in runs}
        for predicted in predictions.values():
            ground_truth[predicted == IGNORE] = IGNORE  # The image's nodata.
        windows = iterate_blocks(
            ground_truth.shape, *(ground_truth.shape if by_scene else (_BLOCK_SIZE, _BLOCK_SIZE))
        )
        unit_slices = [
            window.toslices()
            for window in windows
            if ground_truth[window.toslices()].min() != IGNORE
        ]
        for run, predicted in predictions.items():
            predicted[ground_truth == IGNORE] = 0
            confusions[run] += [
                compute_confusion_matrix(ground_truth[unit], predicted[unit], len(classes))
                for unit in unit_slices
            ]
            boundaries[run] += count_boundary_pixels(ground_truth, predicted, len(classes))

    included_class_mask = np.array([name not in excluded for name in classes])

    def compute_run_scores(run: Path) -> dict[str, Any]:
        intersections, unions = boundaries[run][:, included_class_mask & (boundaries[run][1] > 0)]
        boundary_iou = 100 * float(np.mean(intersections / unions)) if unions.size else None
        return {
            **compute_scores(np.sum(confusions[run], 0), classes, excluded),
            "bIoU": boundary_iou,
        }

    ranking = [
        ConfigScores(
            config,
            [compute_run_scores(run) for run in config.runs],
            np.mean([confusions[run] for run in config.runs], 0),
        )
        for config in compared_configs
    ]
    ranking.sort(key=lambda config_scores: -config_scores.miou)
    for config_scores in ranking[1:]:
        config_scores.difference = compute_paired_difference(
            config_scores.confusions, ranking[0].confusions, included_class_mask
        )
    unit_count = len(ranking[0].confusions)
    return (
        ranking,
        f"{unit_count} scenes" if by_scene else f"{unit_count} blocks of up to {_BLOCK_SIZE} px",
    )
