"""Confusion matrices in int64, and the scores that follow from them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import ndimage

_CHUNK_SIZE = 1 << 22


def compute_confusion_matrix(
    ground_truth: np.ndarray, predicted: np.ndarray, num_classes: int
) -> np.ndarray:
    """Count pixels by true class (rows) and predicted class. Labels >= num_classes are ignored."""
    ground_truth, predicted = ground_truth.ravel(), predicted.ravel()
    counts = np.zeros((num_classes + 1) * num_classes, np.int64)
    for start in range(0, ground_truth.size, _CHUNK_SIZE):
        rows = np.minimum(ground_truth[start : start + _CHUNK_SIZE].astype(np.int64), num_classes)
        cells = rows * num_classes + predicted[start : start + _CHUNK_SIZE]
        counts += np.bincount(cells, minlength=counts.size)
    return counts.reshape(-1, num_classes)[:-1]


def compute_scores(
    confusion: np.ndarray, classes: Sequence[str], excluded: Sequence[str] = ()
) -> dict[str, Any]:
    """Return scores in percent. A class neither labelled nor predicted is None, and in no mean.

    Args:
        excluded: Classes left out of ``mIoU`` and ``mF1``. ``mIoU_all`` then includes them.
    """
    counts = confusion.astype(np.float64)
    true_positives, true_counts, predicted_counts, total = (
        counts.diagonal(),
        counts.sum(1),
        counts.sum(0),
        counts.sum(),
    )
    included_class_mask = np.array([name not in excluded for name in classes])
    with np.errstate(invalid="ignore", divide="ignore"):
        per_class = {
            "IoU": true_positives / (true_counts + predicted_counts - true_positives),
            "F1": 2 * true_positives / (true_counts + predicted_counts),
            "precision": true_positives / predicted_counts,
            "recall": true_positives / true_counts,
        }
        accuracy, chance_accuracy = (
            true_positives.sum() / total,
            true_counts @ predicted_counts / total**2,
        )
        means = {
            "mIoU": _compute_mean(per_class["IoU"][included_class_mask]),
            **({"mIoU_all": _compute_mean(per_class["IoU"])} if excluded else {}),
            "mF1": _compute_mean(per_class["F1"][included_class_mask]),
            "OA": accuracy,
            "kappa": (accuracy - chance_accuracy) / (1 - chance_accuracy),
        }
    return {
        **{name: _convert_to_percent(value) for name, value in means.items()},
        "per_class": {
            name: {key: _convert_to_percent(values[index]) for key, values in per_class.items()}
            for index, name in enumerate(classes)
        },
    }


def build_report(
    confusions: Sequence[tuple[str, np.ndarray]],
    classes: Sequence[str],
    excluded: Sequence[str],
    protocol: Mapping[str, str],
) -> dict[str, Any]:
    """Return the contents of ``metrics.json``, given each scene's name and confusion matrix."""
    total_confusion = np.sum([confusion for _, confusion in confusions], axis=0)
    return {
        **compute_scores(total_confusion, classes, excluded),
        **protocol,
        "classes": [name for name in classes if name not in excluded],
        "confusion": total_confusion.tolist(),
        "scenes": {
            name: {
                "mIoU": compute_scores(confusion, classes, excluded)["mIoU"],
                "confusion": confusion.tolist(),
            }
            for name, confusion in confusions
        },
    }


def summarise_report(report: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scores of ``metrics.json`` without the names of the data set and its scenes."""
    summary = {key: value for key, value in report.items() if key not in ("dataset", "scenes")}
    return {**summary, "scene_count": len(report["scenes"])}


def _compute_mean(values: np.ndarray) -> float:
    return np.nansum(values) / np.isfinite(values).sum()


def _convert_to_percent(value: float) -> float | None:
    return round(100 * float(value), 4) if np.isfinite(value) else None


def count_boundary_pixels(
    ground_truth: np.ndarray, predicted: np.ndarray, num_classes: int, width: int = 3
) -> np.ndarray:
    """Return the (2, C) intersections and unions of Boundary IoU (Cheng et al. 2021).

    A class's boundary is its pixels within ``width`` of another class, in a square. The scene's
    border is not a boundary. Unlabelled pixels are first masked in both maps.
    """
    predicted = np.where(ground_truth < num_classes, predicted, ground_truth)

    def find_boundary(classes: np.ndarray) -> np.ndarray:
        return ndimage.morphological_gradient(classes, 2 * width + 1, mode="nearest") > 0

    def count_classes(classes: np.ndarray) -> np.ndarray:
        return np.bincount(classes, minlength=num_classes)[:num_classes]

    true_boundary, predicted_boundary = find_boundary(ground_truth), find_boundary(predicted)
    intersections = count_classes(
        ground_truth[true_boundary & predicted_boundary & (ground_truth == predicted)]
    )
    return np.stack(
        [
            intersections,
            count_classes(ground_truth[true_boundary])
            + count_classes(predicted[predicted_boundary])
            - intersections,
        ]
    )
