"""The statistical significance of a difference in mIoU.

Neighbouring pixels are far from independent, so the units here are scenes or large blocks.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

_RESAMPLE_COUNT = 9999


class MiouDifference(NamedTuple):
    """A difference in mIoU points, its 95% bootstrap interval, and a two-sided p-value."""

    points: float
    low: float
    high: float
    p_value: float


def compute_paired_difference(
    first: np.ndarray, second: np.ndarray, included_class_mask: np.ndarray
) -> MiouDifference:
    """Compare two models by their (units, C, C) confusion matrices on the same units.

    The test swaps the two models' results unit by unit. The interval resamples the units.

    Args:
        included_class_mask: True for each class that is included in the mean.
    """
    unit_count = len(first)
    confusions = np.concatenate([first, second])
    intersections = confusions.diagonal(axis1=1, axis2=2)
    unions = confusions.sum(1) + confusions.sum(2) - intersections

    def compute_miou(indices: np.ndarray) -> float:
        counts = np.bincount(indices.astype(int), minlength=2 * unit_count)
        intersection, union = (
            (counts @ intersections)[included_class_mask],
            (counts @ unions)[included_class_mask],
        )
        return (
            100 * float(np.mean(intersection[union > 0] / union[union > 0])) if union.any() else 0.0
        )

    def compute_difference(first_indices: np.ndarray, second_indices: np.ndarray) -> float:
        return compute_miou(first_indices) - compute_miou(second_indices)

    indices = np.arange(unit_count), np.arange(unit_count, 2 * unit_count)
    if unit_count < 2:
        return MiouDifference(compute_difference(*indices), np.nan, np.nan, np.nan)
    options = {"n_resamples": _RESAMPLE_COUNT, "batch": 256, "rng": 0}
    test = stats.permutation_test(
        indices, compute_difference, permutation_type="samples", **options
    )
    interval = stats.bootstrap(
        indices, compute_difference, paired=True, method="percentile", **options
    )
    low, high = map(float, interval.confidence_interval)
    return MiouDifference(float(test.statistic), low, high, float(test.pvalue))
