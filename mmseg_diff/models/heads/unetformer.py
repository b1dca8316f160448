"""UNetFormer's decoder, from Wang et al. 2022: the papers' real-time baseline."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from mmseg_diff.models.layers.windows import compute_offset_bias, merge_windows, partition_windows
from mmseg_diff.resampling import resize

_WINDOW, _HEADS = 8, 8


def _build_conv_bn(
    in_channels: int, out_channels: int, kernel_size: int, *extra_layers: nn.Module
) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), *extra_layers)


def _build_separable_conv(channels: int, kernel_size: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(
            channels, channels, kernel_size, 1, (kernel_size - 1) // 2, groups=channels, bias=False
        ),
        nn.BatchNorm2d(channels),
        nn.Conv2d(channels, channels, 1, bias=False),
    )


class _GlobalLocalBlock(nn.Module):
    """Window attention, linked across windows by strip pooling, beside two convolutions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)
        self.local = nn.ModuleList(
            _build_conv_bn(channels, channels, kernel_size) for kernel_size in (3, 1)
        )
        self.to_qkv = nn.Linear(channels, 3 * channels, bias=False)
        self.bias = nn.Parameter(0.02 * torch.randn(_HEADS, 2 * _WINDOW - 1, 2 * _WINDOW - 1))
        self.project = _build_separable_conv(channels, _WINDOW)
        self.mlp = nn.Sequential(
            nn.BatchNorm2d(channels),
            nn.Conv2d(channels, 4 * channels, 1),
            nn.ReLU6(),
            nn.Conv2d(4 * channels, channels, 1),
        )

    def forward(self, maps: Tensor) -> Tensor:
        normed = self.norm(maps)
        qkv = self.to_qkv(partition_windows(normed, _WINDOW, _WINDOW)).unflatten(
            -1, (3, _HEADS, -1)
        )
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        bias = compute_offset_bias(self.bias, _WINDOW, _WINDOW)[None].to(query.dtype)
        tokens = F.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2)
        attended = merge_windows(tokens, _WINDOW, _WINDOW, maps.shape[2:])
        # Kernels of even size need one more row or column at the far end.
        margin = _WINDOW // 2 - 1
        column_pooled = F.avg_pool2d(
            _pad_by_replication(attended, 1, 0), (_WINDOW, 1), 1, (margin, 0)
        )
        row_pooled = F.avg_pool2d(_pad_by_replication(attended, 0, 1), (1, _WINDOW), 1, (0, margin))
        mixed = column_pooled + row_pooled + sum(conv(normed) for conv in self.local)
        maps = maps + self.project(_pad_by_replication(mixed, 1, 1))
        return maps + self.mlp(maps)


def _pad_by_replication(maps: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(maps, (0, columns, 0, rows), mode="replicate")


class _WeightedFusion(nn.Module):
    """Blends a skip with the upsampled decoder by two learnt, normalised weights."""

    def __init__(self, skip_channels: int, channels: int) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(skip_channels, channels, 1, bias=False)
        self.weights = nn.Parameter(torch.ones(2))
        self.smooth = _build_conv_bn(channels, channels, 3, nn.ReLU6())

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        weights = self.weights.relu() / (self.weights.relu().sum() + 1e-8)
        return self.smooth(
            weights[0] * self.narrow(skip) + weights[1] * resize(coarse, skip.shape[2:])
        )


class _Refinement(nn.Module):
    """A spatial and a channel gate on the finest map."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.channel = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, channels // 16, 1, bias=False),
            nn.ReLU6(),
            nn.Conv2d(channels // 16, channels, 1, bias=False),
        )
        self.project, self.shortcut = (
            _build_separable_conv(channels, 3),
            _build_conv_bn(channels, channels, 1),
        )

    def forward(self, maps: Tensor) -> Tensor:
        gated = maps * (self.spatial(maps).sigmoid() + self.channel(maps).sigmoid())
        return F.relu6(self.project(gated) + self.shortcut(maps))


@MODELS.register_module()
class UNetFormerHead(BaseDecodeHead):
    """Takes four levels, at strides 4 to 32.

    Args:
        auxiliary_weight: The weight of a cross-entropy on the sum of the three attention blocks.
    """

    def __init__(self, channels: int = 64, auxiliary_weight: float = 0.4, **options: Any) -> None:
        levels = {"in_index": (0, 1, 2, 3), "input_transform": "multiple_select"}
        super().__init__(channels=channels, **levels, **options)
        *skip_channels, deepest_channels = self.in_channels
        self.entry = _build_conv_bn(deepest_channels, channels, 1)
        self.blocks = nn.ModuleList(_GlobalLocalBlock(channels) for _ in skip_channels)
        self.fusions = nn.ModuleList(
            _WeightedFusion(width, channels) for width in skip_channels[::-1]
        )
        self.last = nn.Sequential(
            _Refinement(channels), _build_conv_bn(channels, channels, 3, nn.ReLU6())
        )
        self.auxiliary_weight = auxiliary_weight
        self.auxiliary = _build_conv_bn(
            channels,
            channels,
            3,
            nn.ReLU6(),
            nn.Dropout(0.1),
            nn.Conv2d(channels, self.out_channels, 1),
        )

    def _decode(self, features: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        maps, attended = self.entry(features[-1]), []
        for block, fuse, skip in zip(self.blocks, self.fusions, features[-2::-1], strict=True):
            attended.append(block(maps))
            maps = fuse(attended[-1], skip)
        return self.cls_seg(self.last(maps)), attended

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self._decode(features)[0]

    def loss(
        self, features: Sequence[Tensor], samples: list[SegDataSample], train_cfg: Any
    ) -> dict[str, Tensor]:
        logits, attended = self._decode(features)
        labels = torch.cat([sample.gt_sem_seg.data for sample in samples])
        summed = sum(resize(maps, attended[-1].shape[2:]) for maps in attended)
        auxiliary = resize(self.auxiliary(summed).float().contiguous(), labels.shape[1:])
        total = F.cross_entropy(auxiliary, labels, ignore_index=self.ignore_index, reduction="sum")
        mean = total / (labels != self.ignore_index).sum().clamp(min=1)
        losses = self.loss_by_feat(logits.float().contiguous(), samples)
        return {**losses, "loss_aux": self.auxiliary_weight * mean}
