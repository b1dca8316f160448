"""WNetFormer's residual block."""

from torch import Tensor, nn


def _build_convolution(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.GroupNorm(8, out_channels), nn.SiLU()
    )


class ResidualBlock(nn.Module):
    """Two convolutions and a shortcut. With ``time_channels``, the time is added between them."""

    def __init__(self, in_channels: int, out_channels: int, time_channels: int = 0) -> None:
        super().__init__()
        self.first = _build_convolution(in_channels, out_channels)
        self.second = _build_convolution(out_channels, out_channels)
        self.time = nn.Linear(time_channels, out_channels) if time_channels else None
        is_same_width = in_channels == out_channels
        self.shortcut = nn.Identity() if is_same_width else nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, maps: Tensor, time: Tensor | None = None) -> Tensor:
        hidden = self.first(maps)
        if self.time is not None:
            hidden = hidden + self.time(time)[..., None, None]
        return self.second(hidden) + self.shortcut(maps)


class ResidualChain(nn.ModuleList):
    """Blocks in sequence, of which the first changes the width and takes the time."""

    def __init__(self, in_channels: int, out_channels: int, length: int, time_channels: int = 0):
        later_blocks = [ResidualBlock(out_channels, out_channels) for _ in range(length - 1)]
        super().__init__([ResidualBlock(in_channels, out_channels, time_channels), *later_blocks])

    def forward(self, maps: Tensor, time: Tensor | None = None) -> Tensor:
        for block in self:
            maps = block(maps, time)
        return maps
