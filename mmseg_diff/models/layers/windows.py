"""Partitioning maps into windows of tokens, for attention."""

import torch
import torch.nn.functional as F
from torch import Tensor


def partition_windows(maps: Tensor, rows: int, columns: int) -> Tensor:
    """(B, C, H, W) to (windows, rows * columns, C), padded with zeros."""
    bottom_padding, right_padding = -maps.shape[2] % rows, -maps.shape[3] % columns
    if bottom_padding or right_padding:
        maps = F.pad(maps, (0, right_padding, 0, bottom_padding))
    batch_size, channels, height, width = maps.shape
    grid = maps.permute(0, 2, 3, 1).reshape(batch_size, height // rows, rows, width // columns, -1)
    return grid.transpose(2, 3).reshape(-1, rows * columns, channels)


def merge_windows(tokens: Tensor, rows: int, columns: int, size: torch.Size) -> Tensor:
    row_count, column_count = (size[0] + rows - 1) // rows, (size[1] + columns - 1) // columns
    channels = tokens.shape[-1]
    grid = tokens.reshape(-1, row_count, column_count, rows, columns * channels).transpose(2, 3)
    maps = grid.reshape(-1, row_count * rows, column_count * columns, channels).permute(0, 3, 1, 2)
    return maps[..., : size[0], : size[1]]


def get_token_coordinates(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The row and the column of each of a window's tokens."""
    index = torch.arange(rows * columns, device=device)
    return index // columns, index % columns


def compute_offset_bias(table: Tensor, rows: int, columns: int) -> Tensor:
    """For each pair of a window's tokens, the entry of a (..., 2w - 1, 2w - 1) table of offsets."""
    (y, x), centre = get_token_coordinates(rows, columns, table.device), table.shape[-1] // 2
    return table[..., y[:, None] - y + centre, x[:, None] - x + centre]
