"""Conditioning on the noise level."""

import torch
from torch import Tensor, nn


class TimeEmbedding(nn.Module):
    """Sinusoids of a noise level in [0, 1], through an MLP.

    Args:
        max_frequency: In radians over that range. A model that runs at levels
            which it was not trained on needs a low one.
    """

    frequencies: Tensor

    def __init__(self, channels: int, max_frequency: float) -> None:
        super().__init__()
        self.register_buffer(
            "frequencies", max_frequency ** torch.linspace(0, 1, 16), persistent=False
        )
        self.mlp = nn.Sequential(
            nn.Linear(32, channels), nn.SiLU(), nn.Linear(channels, channels), nn.SiLU()
        )

    def forward(self, level: Tensor) -> Tensor:
        angles = level[:, None] * self.frequencies
        return self.mlp(torch.cat([angles.sin(), angles.cos()], 1))


class TimeModulation(nn.Module):
    """Scales and shifts each channel by the time embedding. It starts as the identity."""

    def __init__(self, time_channels: int, channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(time_channels, 2 * channels)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, maps: Tensor, time: Tensor) -> Tensor:
        scale, shift = self.linear(time)[..., None, None].chunk(2, 1)
        return maps * (1 + scale) + shift
