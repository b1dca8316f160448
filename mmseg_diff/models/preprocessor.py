"""Batching, and the one normalisation that every interface shares."""

from collections.abc import Container, Sequence
from math import lcm
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import BaseDataPreprocessor
from mmengine.structures import PixelData
from torch import Tensor

from mmseg_diff.errors import InputError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.models.stock_settings import StockSettings

# After normalisation. A value below every real height marks a missing one, so that any network
# can tell it from the ground without a further channel.
_MIN_HEIGHT, _MISSING_HEIGHT = -0.25, -1.0


class ScenePreprocessor(BaseDataPreprocessor):
    """Stacks training crops on the device. Whole scenes stay on the host, in their own units.

    The output is always in file order, so the BGR images of a stock pipeline are reversed.

    Args:
        stock: The settings of the config's ``SegDataPreProcessor``, if it has one.

    Attributes:
        stock_crop_size: The largest (height, width) of a stock pipeline's training batches so far.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, bands: Bands, stock: StockSettings | None = None) -> None:
        super().__init__(non_blocking=True)
        self.bands, self.stock = bands, stock or StockSettings()
        self._has_stock_config = stock is not None
        self.stock_crop_size: tuple[int, ...] | None = None
        self.set_network_stride(32)
        self.register_buffer("mean", torch.tensor(bands.mean).float().view(-1, 1, 1), False)
        self.register_buffer("std", torch.tensor(bands.std).float().view(-1, 1, 1), False)

    def set_network_stride(self, stride: int) -> None:
        """Pad to multiples of ``stride`` and of the config's ``size_divisor``."""
        self.size_divisor = lcm(stride, self.stock.size_divisor)

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        inputs, samples = list(data["inputs"]), data.get("data_samples")
        self._check_channel_count(len(inputs[0]))
        from_stock = self._is_from_stock_pipeline(inputs[0], samples[0] if samples else {})
        if training:
            inputs, samples = self.cast_data([inputs, samples])
        if from_stock and self.bands.optical == self.bands.channels == 3:
            inputs = [image.flip(0) for image in inputs]
        if not training:
            # mmseg's get_flops.py requires a tensor. Several scenes may differ in size.
            scenes = inputs[0][None] if len(inputs) == 1 else inputs
            return {"inputs": scenes, "data_samples": samples}
        shapes = [*(image.shape[1:] for image in inputs), self.stock.size or (0, 0)]
        size = tuple(map(max, zip(*shapes, strict=True)))
        if from_stock and self.training:
            self.stock_crop_size = tuple(map(max, size, self.stock_crop_size or size))
        for sample in samples or ():
            if "gt_sem_seg" in sample:
                labels = self.pad(sample.gt_sem_seg.data, self.stock.label_pad_value, size)
                sample.gt_sem_seg = PixelData(data=labels)
        crops = [self.pad(image.float(), size=size) for image in inputs]
        return {"inputs": torch.stack(crops), "data_samples": samples}

    def _check_channel_count(self, channel_count: int) -> None:
        if channel_count == self.bands.channels:
            return
        remedy = "Give the data set and the model the same bands."
        if self.bands.height and channel_count == self.bands.optical:
            remedy += (
                " The last channel is height, which mmseg's get_flops.py and stock pipelines do "
                "not supply. Set model.bands.height=None for those."
            )
        raise InputError(
            f"The data has {channel_count} channels, but the model expects "
            f"{self.bands.channels}. {remedy}"
        )

    def _is_from_stock_pipeline(self, image: Tensor, sample: Container[str]) -> bool:
        """Our loaders yield float32, and ``PackScene`` stores the key ``nodata``.

        Every stock data set stores the key ``reduce_zero_label``.
        """
        if "nodata" in sample:
            return False
        return self._has_stock_config or image.dtype == torch.uint8 or "reduce_zero_label" in sample

    def pad(
        self, maps: Tensor, value: float = torch.nan, size: Sequence[int] | None = None
    ) -> Tensor:
        """Pad maps at the bottom and right: to ``size``, then to multiples of the stride."""
        shape = maps.shape[-2:]
        sides = zip(size or shape, shape, strict=True)
        bottom_padding, right_padding = (
            target - side + -target % self.size_divisor for target, side in sides
        )
        return (
            F.pad(maps, (0, right_padding, 0, bottom_padding), value=value)
            if bottom_padding or right_padding
            else maps
        )

    def normalise(self, inputs: Tensor) -> Tensor:
        """Standardise (B, channels, H, W) pixels in float32. NaN becomes ``stock.pad_value``.

        The asinh of the height resolves low vegetation and compresses tall structures.
        """
        optical_count = self.bands.optical
        values = (inputs[:, :optical_count] - self.mean) / self.std
        if self.stock.network_takes_bgr:
            values = values.flip(1)
        if self.bands.height:
            height = (inputs[:, optical_count:] / self.bands.height_scale).clamp(-2, 40)
            height = (height + (height * height + 1).sqrt()).log()
            if self.bands.height_optional:
                height = height.clamp(min=_MIN_HEIGHT).where(~height.isnan(), _MISSING_HEIGHT)
            values = torch.cat([values, height], 1)
        return values.nan_to_num(self.stock.pad_value)
