"""Random changes of the kinds by which two surveys of the same ground differ."""

from typing import Any

import cv2
import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS
from numpy.random import normal, random, uniform
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from mmseg_diff.errors import ConfigError
from mmseg_diff.geo.bands import Bands


@TRANSFORMS.register_module()
class SurveyJitter(BaseTransform):
    """Changes the light, sharpness, noise and compression of a crop, and degrades its height.

    It takes any number of bands in any unit, and preserves nodata. Labels do not move.

    Args:
        strength: A factor on the probability of every change but the removal of height.
        height_dropout: The probability of a crop without height, if ``bands.height_optional``.
        warmup_crops: The probabilities rise linearly over this many crops, so that a very short
            run learns the unaltered survey first.
    """

    def __init__(
        self, strength: float = 1.0, height_dropout: float = 0.3, warmup_crops: int = 600
    ) -> None:
        if strength < 0 or not 0 <= height_dropout <= 1:
            raise ConfigError(
                "SurveyJitter",
                f"has strength={strength} and height_dropout={height_dropout}. strength must not "
                "be negative, and height_dropout must be from 0 to 1.",
            )
        self.strength, self.height_dropout = strength, height_dropout
        self.warmup_crops = warmup_crops

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        bands, pixels = results["bands"], np.moveaxis(results["img"], -1, 0).copy()
        crop_index = results.get("crop_id", self.warmup_crops) % (1 << 32)
        strength = self.strength * min((crop_index + 1) / (self.warmup_crops + 1), 1)
        optical, height = torch.from_numpy(pixels).tensor_split([bands.optical])
        optical.copy_(_alter_optical(optical, bands, strength))
        if bands.height:
            height.copy_(_alter_height(height / bands.height_scale, strength) * bands.height_scale)
        if bands.height and bands.height_optional:
            if random() < self.height_dropout:
                height.fill_(torch.nan)
            elif random() < self.height_dropout / 6:
                height[_draw_smooth_field(height) > 0.5] = torch.nan
        return {**results, "img": np.moveaxis(pixels, 0, -1)}


def _alter_optical(optical: Tensor, bands: Bands, strength: float) -> Tensor:
    changes = [change for change, rate in _OPTICAL_CHANGES if random() < rate * strength]
    if not changes:
        return optical
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (bands.mean, bands.std))
    # Light scales values about zero, unless a band is signed or is offset far from zero.
    black_level = torch.where(mean > std, (mean - 6 * std).clamp(min=0), mean - 3 * std)
    value_range = mean + 3.5 * std - black_level
    image = ((optical - black_level) / value_range).nan_to_num(0.4).clamp(min=0)
    for change in changes:
        image = change(image)
    values = image * value_range + black_level
    if bands.dtype == "uint8" and not ((optical < 0) | (optical > 255)).any():
        values = values.clamp(0, 255)
    return values.where(~optical.isnan(), optical)


def _change_light(image: Tensor) -> Tensor:
    """Gamma, exposure, white balance and saturation."""
    # A change of colour temperature tilts the spectrum, and each band also varies by itself.
    tint = normal(0, 0.07) * np.linspace(1, -1, len(image)) + normal(0, 0.035, len(image))
    gains = np.exp(np.clip(normal(-0.05, 0.2), -0.6, 0.35) + tint)[:, None, None]
    image = TF.adjust_gamma(image[:, None], np.exp(uniform(-0.3, 0.3)))[:, 0]
    image = image.mean(0).lerp(image, np.exp(normal(0, 0.2)))
    return image * torch.from_numpy(gains).float()


def _change_contrast(image: Tensor) -> Tensor:
    """A stretch to the scene's own range of values, or haze."""
    if random() < 0.35:
        return image.mean().lerp(image, np.exp(uniform(0, 0.9)))
    airlight = torch.from_numpy(uniform(0.6, 0.9) + normal(0, 0.03, (len(image), 1, 1))).float()
    return image.lerp(airlight, uniform(0, 0.42))


def _add_shadow(image: Tensor) -> Tensor:
    shadow = ((_draw_smooth_field(image) - 0.5) * np.exp(uniform(2, 5))).sigmoid()
    return image * (1 - uniform(0.2, 0.6) * shadow)


def _change_sharpness(image: Tensor) -> Tensor:
    blurred = _blur_image(image, uniform(0.5, 1.6))
    return blurred if random() < 0.8 else blurred.lerp(image, uniform(1.3, 2.2))


def _coarsen_pixels(image: Tensor) -> Tensor:
    """As a coarser survey is read: each of its pixels is repeated."""
    return _reduce_resolution(image, uniform(1.3, 2.6), InterpolationMode.NEAREST_EXACT)


def _add_noise(image: Tensor) -> Tensor:
    shape = image.shape if random() < 0.7 else image.shape[1:]
    return image + uniform(0.005, 0.05) * _draw_gaussian(shape)


def _compress_image(image: Tensor) -> Tensor:
    """Add the error of JPEG, which takes 8 bits in one band or three."""
    quantised = TF.to_dtype(image.clamp(0, 1), torch.uint8, scale=True)
    options = [cv2.IMWRITE_JPEG_QUALITY, int(uniform(12, 70))]
    decoded = quantised.numpy().copy()
    bgr_view = decoded[::-1].transpose(1, 2, 0)
    for plane in [bgr_view] if len(image) == 3 else decoded:
        plane[:] = cv2.imdecode(cv2.imencode(".jpg", plane, options)[1], cv2.IMREAD_UNCHANGED)
    return image + (torch.from_numpy(decoded).float() - quantised) / 255


# In the order in which they act on real light.
_OPTICAL_CHANGES = (
    (_add_shadow, 0.07),
    (_change_light, 0.55),
    (_change_contrast, 0.24),
    (_change_sharpness, 0.2),
    (_coarsen_pixels, 0.07),
    (_add_noise, 0.1),
    (_compress_image, 0.1),
)


def _alter_height(height: Tensor, strength: float) -> Tensor:
    """Misregister, coarsen, rescale and roughen a height in units of ``height_scale``."""
    if random() < 0.2 * strength:
        rows, columns = (
            (torch.arange(length) + round(normal(0, 3))).clamp(0, length - 1)
            for length in height.shape[1:]
        )
        height = height[:, rows][:, :, columns]
    if random() < 0.1 * strength:
        height = _reduce_resolution(height, uniform(2, 8), InterpolationMode.BILINEAR)
    if random() < 0.2 * strength:
        height = height * np.exp(normal(0, 0.25))
    if random() < 0.1 * strength:
        ground_error = uniform(0, 0.6) * (_draw_smooth_field(height) - 0.4)
        height = height + ground_error + uniform(0, 0.12) * _draw_gaussian(height.shape)
    return height


def _blur_image(image: Tensor, sigma: float) -> Tensor:
    radius = min(round(2.5 * sigma), min(image.shape[1:]) - 1)
    return TF.gaussian_blur(image, [2 * radius + 1] * 2, [sigma] * 2)


def _reduce_resolution(image: Tensor, factor: float, mode: InterpolationMode) -> Tensor:
    size = list(image.shape[1:])
    return TF.resize(TF.resize(image, [max(round(n / factor), 1) for n in size]), size, mode)


def _draw_gaussian(shape: torch.Size) -> Tensor:
    generator = torch.Generator().manual_seed(np.random.randint(1 << 31))
    return torch.randn(shape, generator=generator)


def _draw_smooth_field(image: Tensor) -> Tensor:
    """Return (1, H, W) values from about 0 to 1."""
    knots = torch.from_numpy(random((1, *np.random.randint(2, 6, 2)))).float()
    return TF.resize(knots, list(image.shape[1:]), InterpolationMode.BICUBIC)
