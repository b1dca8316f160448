"""Cross-attention dual-encoder fusion (PKDiff, eq. 11-19)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor, nn

from mmseg_diff.models.layers.height_attention import HeightAttention
from mmseg_diff.resampling import resize


@MODELS.register_module()
class CADEFNeck(BaseModule):
    """Fuses height into a feature pyramid, and then the pyramid from the top down.

    Args:
        in_channels: The widths of the backbone's levels, finest first.
        out_channels: The width of all fused levels, or of each.
        strides: The strides of the levels that take height. All but the last are gated.
        windows: The attention window at each of those levels, in feature pixels. At a window of
            1 a pixel can attend only to itself, so its height embedding is simply added.
        start_level: Levels before this pass through unchanged.
        height_channels: The width of the height embedding at each attending level.
        normalise: False gives each convolution a bias in place of the norm of ``norm_cfg``. A
            per-sample norm, such as GroupNorm, would cancel the magnitude of the height.
        with_height: Without it, only the top-down fusion remains. The segmentor sets it.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int | Sequence[int] = 64,
        strides: Sequence[int] = (4, 8, 16),
        windows: Sequence[int] = (8, 8, 8),
        start_level: int = 0,
        height_channels: Sequence[int] = (16, 32, 32),
        heads: int = 2,
        norm_cfg: dict[str, Any] | None = None,
        with_height: bool = True,
        normalise: bool = True,
    ) -> None:
        super().__init__()
        norm_cfg = (norm_cfg or {"type": "BN"}) if normalise else None
        self.start_level, self.strides = start_level, tuple(strides)
        self.tile = max(stride * window for stride, window in zip(strides, windows, strict=True))
        fused_channels = in_channels[start_level:]
        widths = (
            [out_channels] * len(fused_channels) if isinstance(out_channels, int) else out_channels
        )
        self.feature_channels = [*in_channels[:start_level], *widths]
        self.laterals = nn.ModuleList(
            ConvModule(in_width, width, 1, norm_cfg=norm_cfg, act_cfg=None)
            for in_width, width in zip(fused_channels, widths, strict=True)
        )
        self.narrowings = nn.ModuleList(
            nn.Identity() if fine == coarse else nn.Conv2d(coarse, fine, 1)
            for fine, coarse in pairwise(widths)
        )
        self.outputs = nn.ModuleList(
            ConvModule(width, width, 3, padding=1, norm_cfg=norm_cfg) for width in widths[:-1]
        )
        self.embeddings, self.attentions = nn.ModuleList(), nn.ModuleList()
        previous_width, previous_stride = 1, 1
        levels = zip(strides, windows, height_channels, strict=True) if with_height else ()
        for level, (stride, window, width) in enumerate(levels):
            patch_size = stride // previous_stride
            self.embeddings.append(
                nn.Sequential(
                    ConvModule(
                        previous_width, width, patch_size, stride=patch_size, norm_cfg=norm_cfg
                    ),
                    ConvModule(width, width, 3, padding=1, norm_cfg=norm_cfg),
                )
            )
            gated = stride != strides[-1]
            self.attentions.append(
                HeightAttention(widths[level], width, window, heads, gated)
                if window > 1
                else nn.Conv2d(width, widths[level], 1)
            )
            previous_width, previous_stride = width, stride

    def forward(self, features: Sequence[Tensor], height: Tensor | None = None) -> list[Tensor]:
        """Fuse features with a (B, 1, H, W) height at the size of the image."""
        levels = [conv(features[self.start_level + i]) for i, conv in enumerate(self.laterals)]
        if self.attentions:
            if height is None:
                raise ValueError("CADEFNeck needs a height. Use it under SceneSegmentor.")
            embedded = height = height.contiguous()
            for i, attention in enumerate(self.attentions):
                size = levels[i].shape[2:]
                embedded = resize(self.embeddings[i](embedded), size)
                if isinstance(attention, HeightAttention):
                    pooled = resize(F.avg_pool2d(height, self.strides[i]), size)
                    levels[i] = attention(levels[i], embedded, pooled)
                else:
                    levels[i] = levels[i] + attention(embedded)
        for i in reversed(range(len(self.outputs))):
            coarser = resize(self.narrowings[i](levels[i + 1]), levels[i].shape[2:])
            levels[i] = self.outputs[i](levels[i] + coarser)
        return [*features[: self.start_level], *levels]
