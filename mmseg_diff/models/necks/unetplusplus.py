"""UNet++'s nested decoder, from segmentation_models.pytorch."""

from collections.abc import Sequence

from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor

from mmseg_diff.imports import import_extra


@MODELS.register_module()
class UNetPlusPlusNeck(BaseModule):
    """Turns five levels, at strides 2 to 32, into one at full size."""

    def __init__(
        self, in_channels: Sequence[int], channels: Sequence[int] = (256, 128, 64, 32, 16)
    ) -> None:
        super().__init__()
        smp = import_extra("segmentation_models_pytorch.decoders.unetplusplus.decoder", "baselines")
        # The decoder expects the image as a first level, and discards it.
        self.decoder = smp.UnetPlusPlusDecoder([0, *in_channels], tuple(channels))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [self.decoder([None, *features])]
