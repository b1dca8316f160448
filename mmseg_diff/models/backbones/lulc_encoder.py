"""LULC-SegNet's encoder: an atrous CNN beside the clustered features of a frozen DDPM."""

from pathlib import Path
from typing import Any

import torch
from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor, nn

from mmseg_diff.checkpoints import read_checkpoint
from mmseg_diff.errors import FileError
from mmseg_diff.models.backbones.timm_encoder import TimmEncoder
from mmseg_diff.models.ddpm import DDPM
from mmseg_diff.models.layers.acm import AttentionClustering
from mmseg_diff.models.layers.selective_kernel import SelectiveKernel


@MODELS.register_module()
class LULCEncoder(BaseModule):
    """Returns shallow features at stride 4 and deep ones at stride 16, for a DeepLabV3+ head.

    Args:
        cnn: The arguments of a :class:`TimmEncoder` that can be dilated.
        attention: Apply SK attention to the CNN's features.
        ddpm: The arguments of stage 1's :class:`DDPM`, or None for the CNN alone.
        ddpm_weights: Stage 1's ``model.pth``.
        ddpm_config: Stage 1's config, to name in the error if its weights are missing.
        clusters, acm_attention, acm_channels: See :class:`AttentionClustering`.
        shallow_channels: The width of the CNN's and the DDPM's features once they are joined.
        optical_bands: How many leading bands the DDPM takes. The segmentor sets it.
    """

    def __init__(
        self,
        in_channels: int,
        cnn: dict[str, Any],
        attention: bool = True,
        ddpm: dict[str, Any] | None = None,
        ddpm_weights: str = "",
        ddpm_config: str = "",
        clusters: int | None = 5,
        acm_attention: bool = True,
        acm_channels: int = 64,
        shallow_channels: int = 128,
        optical_bands: int | None = None,
    ) -> None:
        super().__init__()
        self.cnn = TimmEncoder(in_channels=in_channels, out_indices=(1, 4), output_stride=16, **cnn)
        shallow, deep = self.cnn.feature_channels
        self.attend = nn.ModuleList(
            SelectiveKernel(width) if attention else nn.Identity() for width in (shallow, deep)
        )
        self.optical_bands = optical_bands or in_channels
        self.ddpm_weights, self.ddpm_config = ddpm_weights, ddpm_config
        self.ddpm = None if ddpm is None else DDPM(self.optical_bands, **ddpm).requires_grad_(False)
        if self.ddpm is not None:
            widths = self.ddpm.feature_channels
            self.acm = AttentionClustering(widths, acm_channels, clusters, acm_attention)
            shallow += acm_channels
        self.join = nn.Conv2d(shallow, shallow_channels, 1)
        self.feature_channels = [shallow_channels, deep]

    def init_weights(self) -> None:
        self.cnn.init_weights()
        if self.ddpm is None:
            return
        if not Path(self.ddpm_weights).is_file():
            raise FileError(
                self.ddpm_weights,
                "is missing, and LULC-SegNet needs these weights from stage 1. Run: "
                f"mmseg-diff train {self.ddpm_config} --work-dir {Path(self.ddpm_weights).parent}",
            )
        state_dict = read_checkpoint(self.ddpm_weights)["state_dict"]
        weights = {key.removeprefix("ddpm."): value for key, value in state_dict.items()}
        try:
            self.ddpm.load_state_dict(weights)
        except RuntimeError as error:
            raise FileError(
                self.ddpm_weights,
                f"is not a DDPM of this shape. Give model.backbone.ddpm the "
                f"settings of model.ddpm in {self.ddpm_config}, and both stages the same bands.",
            ) from error

    def forward(self, image: Tensor) -> list[Tensor]:
        shallow, deep = (
            attend(maps) for attend, maps in zip(self.attend, self.cnn(image), strict=True)
        )
        if self.ddpm is not None:
            ddpm_features = self.ddpm.features(image[:, : self.optical_bands])
            shallow = torch.cat([shallow, self.acm(ddpm_features, shallow.shape[2:])], 1)
        return [self.join(shallow), deep]
