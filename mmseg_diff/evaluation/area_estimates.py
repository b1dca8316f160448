"""Class areas and accuracies from a probability sample, with 95% confidence intervals.

The estimators are those of Olofsson et al. (2014), Remote Sensing of Environment 148, 42-57,
with the map's classes as strata. They also hold for a simple random or systematic sample.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

_Z_95 = 1.96
_MAX_BERNOULLI_VARIANCE = 0.25


def estimate_areas(
    confusion: np.ndarray, mapped_areas: np.ndarray, classes: Sequence[str]
) -> dict[str, Any]:
    """Return accuracies in percent and areas, each with the half-width of its interval as ``_ci``.

    The paper leaves two cases undefined. A stratum with one point is given the largest possible
    variance. A mapped class without a point is left out of the population, so its area and its
    accuracies are None.

    Args:
        confusion: Points by reference class (rows) and map class, the transpose of the paper's.
        mapped_areas: The area of each class in the map, in any unit.
    """
    counts = confusion.T.astype(np.float64)
    sample_sizes = counts.sum(1, keepdims=True)
    is_sampled = sample_sizes[:, 0] > 0
    total_area = mapped_areas[is_sampled].sum()
    weights = np.where(is_sampled, mapped_areas / total_area, 0)[:, None]
    shares = counts / np.maximum(sample_sizes, 1)
    share_variances = shares * (1 - shares) / np.maximum(sample_sizes - 1, 1)
    share_variances[sample_sizes[:, 0] == 1] = _MAX_BERNOULLI_VARIANCE
    cells, cell_variances = weights * shares, weights**2 * share_variances  # Equation 4
    proportions, proportion_variances = cells.sum(0), cell_variances.sum(0)  # Equations 9 and 10
    proportions[~is_sampled & (mapped_areas > 0)] = np.nan
    users = np.where(is_sampled, shares.diagonal(), np.nan)
    with np.errstate(invalid="ignore", divide="ignore"):
        producers = cells.diagonal() / proportions
        producer_variances = (  # Equation 7
            (1 - producers) ** 2 * cell_variances.diagonal()
            + producers**2 * (proportion_variances - cell_variances.diagonal())
        ) / proportions**2
    per_class = {
        name: {
            "points": int(sample_sizes[i, 0]),
            "mapped_area": _round_number(mapped_areas[i]),
            **_build_interval("area", proportions[i], proportion_variances[i], total_area),
            **_build_interval("users_accuracy", users[i], share_variances[i, i], 100),  # Equation 6
            **_build_interval("producers_accuracy", producers[i], producer_variances[i], 100),
        }
        for i, name in enumerate(classes)
    }
    return {
        **_build_interval("OA", cells.trace(), cell_variances.trace(), 100),  # Equations 1 and 5
        "total_area": _round_number(total_area),
        "unsampled_area": _round_number(mapped_areas[~is_sampled].sum()),
        "per_class": per_class,
    }


def _build_interval(key: str, estimate: float, variance: float, scale: float) -> dict[str, Any]:
    if not np.isfinite(estimate):
        return {key: None, f"{key}_ci": None}
    half_width = _Z_95 * np.sqrt(variance)
    return {key: _round_number(scale * estimate), f"{key}_ci": _round_number(scale * half_width)}


def _round_number(value: float) -> float:
    return round(float(value), 6)
