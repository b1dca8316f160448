"""Whether an image's values are in the units of a model's training images."""

import numpy as np

from mmseg_diff.geo.bands import Bands


def compute_expected_magnitude(bands: Bands) -> float:
    return max(abs(mean) + 2 * std for mean, std in zip(bands.mean, bands.std, strict=True))


def is_in_model_units(pixels: np.ndarray, dtype: str, bands: Bands) -> bool:
    """Whether the sampled ``pixels`` of an image of ``dtype`` could be in the units of ``bands``.

    Scenes of one sensor can differ a thousandfold, as radar does over water and towns. An image
    of the training images' type therefore fails only if it looks like another common encoding.
    """
    if not pixels.any() or dtype == bands.dtype == "uint8":
        return True
    expected = compute_expected_magnitude(bands)
    typical, maximum = np.percentile(np.abs(pixels), [90, 99]).tolist()
    is_decibel_model = max(bands.mean) < -3
    if (is_decibel_model and pixels.min() >= 0) or (
        min(bands.mean) > 0 and np.median(pixels) < -max(3, expected)
    ):
        return False
    if bands.dtype == "uint8":
        return expected / 50 <= maximum <= 255.5
    if dtype == "uint8":
        return expected / 50 <= maximum <= 10 * expected and expected <= 400
    if dtype.startswith("float") != bands.dtype.startswith("float"):
        return expected / 50 <= maximum <= 10 * expected
    is_unit_interval = dtype.startswith("float") and maximum <= 2 and max(bands.mean) > 10
    is_eight_bit = maximum > 100 and pixels.max() <= 255 and expected > 50 * maximum
    is_wider = typical > max(20, expected * (10 if expected <= 400 else 50))
    return not (is_unit_interval or is_eight_bit or is_wider)
