"""Selective-kernel attention (LULC-SegNet, eq. 10)."""

import torch
from torch import Tensor, nn


class SelectiveKernel(nn.Module):
    """Blends a 3 x 3 and a dilated 5 x 5 branch, with channel weights from the global mean."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels, groups = max(channels // 16, 32), max(channels // 32, 1)
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(channels, channels, 3, 1, dilation, dilation, groups, bias=False),
                nn.BatchNorm2d(channels),
                nn.ReLU(inplace=True),
            )
            for dilation in (1, 2)
        )
        self.choose = nn.Sequential(
            nn.Linear(channels, hidden_channels),
            nn.ReLU(),
            nn.Linear(hidden_channels, 2 * channels),
        )

    def forward(self, maps: Tensor) -> Tensor:
        small_field, large_field = (branch(maps) for branch in self.branches)
        scores = self.choose((small_field + large_field).mean((2, 3))).unflatten(1, (2, -1))
        return torch.lerp(
            small_field, large_field, scores.softmax(1)[:, 1, :, None, None].to(small_field.dtype)
        )
