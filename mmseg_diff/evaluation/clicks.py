"""The clicks of a simulated user who corrects a map."""

import numpy as np
from scipy.ndimage import distance_transform_edt

from mmseg_diff.geo.legend import UNKNOWN

_MIN_SPACING = 40


def simulate_clicks(
    predicted: np.ndarray, ground_truth: np.ndarray, max_count: int
) -> list[tuple[int, int, int]]:
    """Return the row, column and true class of the deepest pixels of the errors.

    The user does not see the effect of one click before making the next.
    """
    is_wrong = (predicted != ground_truth) & (ground_truth < UNKNOWN)
    depth = distance_transform_edt(np.pad(is_wrong, 1))[1:-1, 1:-1]
    y, x = np.indices(depth.shape)
    clicks: list[tuple[int, int, int]] = []
    while len(clicks) < max_count and depth.any():
        row, column = divmod(int(depth.argmax()), depth.shape[1])
        clicks.append((row, column, int(ground_truth[row, column])))
        depth[np.hypot(y - row, x - column) <= _MIN_SPACING] = 0
    return clicks
