"""Augmentations that support any number of bands and a height channel."""

from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS


@TRANSFORMS.register_module()
class RandomDihedral(BaseTransform):
    """One of a square's eight flips and 90-degree rotations, on image, height and label alike."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        flip_rows, flip_columns, transpose = np.random.randint(2, size=3).tolist()
        for key in ("img", *results.get("seg_fields", ())):
            flipped = results[key][:: 1 - 2 * flip_rows, :: 1 - 2 * flip_columns]
            is_square = flipped.shape[0] == flipped.shape[1]
            results[key] = flipped.swapaxes(0, 1) if transpose and is_square else flipped
        return results


@TRANSFORMS.register_module()
class OpticalJitter(BaseTransform):
    """Random colour changes that preserve height and nodata, in any units.

    Args:
        brightness: The maximum shift, in standard deviations of the band.
        contrast: The maximum relative scaling about the band's mean.
        colour: The maximum shift of one band against the others, in standard deviations.
        saturation: The maximum relative scaling about each pixel's grey.
    """

    def __init__(
        self,
        brightness: float = 0.2,
        contrast: float = 0.15,
        colour: float = 0.05,
        saturation: float = 0.0,
    ) -> None:
        self.brightness, self.contrast = brightness, contrast
        self.colour, self.saturation = colour, saturation

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        bands = results["bands"]
        brightness_draw, contrast_draw, saturation_draw, *colour_draws = np.random.uniform(
            -1, 1, 3 + bands.optical
        ).tolist()
        gain = 1 + self.contrast * contrast_draw
        optical = results["img"].transpose(2, 0, 1)[: bands.optical]
        if self.saturation:
            optical += (optical - optical.mean(0)) * (self.saturation * saturation_draw)
        for band, mean, std, colour_draw in zip(
            optical, bands.mean, bands.std, colour_draws, strict=True
        ):
            band *= gain
            band += mean * (1 - gain) + std * (
                self.brightness * brightness_draw + self.colour * colour_draw
            )
        return results
