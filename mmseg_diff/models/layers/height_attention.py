"""Cross-attention from image to height, within windows (PKDiff, eq. 12-19)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmseg_diff.models.layers.windows import (
    compute_offset_bias,
    get_token_coordinates,
    merge_windows,
    partition_windows,
)


def apply_sobel(height: Tensor) -> Tensor:
    """The slopes along x and y, (B, 2, H, W), of a (B, 1, H, W) map. Edges are replicated."""
    padded = F.pad(height, (1, 1, 1, 1), mode="replicate")
    x_differences, y_differences = (
        padded[..., 2:] - padded[..., :-2],
        padded[..., 2:, :] - padded[..., :-2, :],
    )
    along_x = (
        x_differences[..., :-2, :] + 2 * x_differences[..., 1:-1, :] + x_differences[..., 2:, :]
    )
    along_y = y_differences[..., :-2] + 2 * y_differences[..., 1:-1] + y_differences[..., 2:]
    return torch.cat([along_x, along_y], 1)


class SobelGate(nn.Module):
    """Eq. 19: a weight in [0, 1] for each pixel, from the magnitude of the height gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 3, padding=1)
        nn.init.constant_(self.conv.weight, 1 / 9)

    def forward(self, slopes: Tensor) -> Tensor:
        return self.conv((slopes.square().sum(1, keepdim=True) + 1e-12).sqrt()).sigmoid()


class HeightAttention(nn.Module):
    """Image queries attend to height keys and values, in square windows.

    The bias of eq. 15 is a learnt function of the offset between two pixels, plus the product of
    their height-aware encodings (eq. 13). The former initially favours near pixels.

    Args:
        gated: Weigh the update by the Sobel gate (eq. 18), as fine scales do.
    """

    def __init__(
        self, channels: int, height_channels: int, window: int, heads: int, gated: bool
    ) -> None:
        super().__init__()
        self.window, self.heads = window, heads
        self.query = nn.Linear(channels, channels)
        self.key_value = nn.Linear(height_channels, 2 * channels)
        self.encoding = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 16))
        offsets = torch.arange(1 - window, window).float()
        self.offset_bias = nn.Parameter(-2 * torch.hypot(offsets[:, None], offsets).log1p())
        self.gate = SobelGate() if gated else None

    def forward(self, image: Tensor, embedded: Tensor, height: Tensor) -> Tensor:
        """Update (B, C, H, W) image features from the embedded and the plain height."""
        size = image.shape[2:]
        rows, columns = (self.window if side >= self.window else side for side in size)
        slopes = apply_sobel(height)
        query = self.query(partition_windows(image, rows, columns))
        key, value = self.key_value(partition_windows(embedded, rows, columns)).chunk(2, -1)
        bias = self._compute_bias(
            partition_windows(torch.cat([height, slopes], 1), rows, columns), rows, columns
        )
        query, key, value = (
            tokens.unflatten(-1, (self.heads, -1)).transpose(1, 2) for tokens in (query, key, value)
        )
        attended = F.scaled_dot_product_attention(query, key, value, bias[:, None].to(query.dtype))
        update = merge_windows(attended.transpose(1, 2).flatten(2), rows, columns, size)
        return image + (update if self.gate is None else update * self.gate(slopes))

    def _compute_bias(self, height_tokens: Tensor, rows: int, columns: int) -> Tensor:
        coordinates = torch.stack(get_token_coordinates(rows, columns, height_tokens.device), 1)
        position = (coordinates / self.window).expand(height_tokens.shape[0], -1, -1)
        query_encoding, key_encoding = self.encoding(
            torch.cat([position, height_tokens], -1)
        ).chunk(2, -1)
        return torch.baddbmm(
            compute_offset_bias(self.offset_bias, rows, columns), query_encoding, key_encoding.mT
        )
