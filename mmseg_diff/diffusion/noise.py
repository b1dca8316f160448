"""Noise that depends on a seed alone, and so not on the batch, the rank or the window."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

PATTERN_SIZE = 64


def draw_training_noise(
    seeds: Sequence[int], draw_index: int, shape: Sequence[int], device: torch.device
) -> Tensor:
    """Gaussian noise of shape (samples, *shape), from each sample's seed and ``draw_index``."""
    generator = torch.Generator(device)
    noise = torch.empty(len(seeds), *shape, device=device)
    for sample, seed in zip(noise, seeds, strict=True):
        generator.manual_seed(int(np.random.SeedSequence([seed, draw_index]).generate_state(1)[0]))
        sample.normal_(generator=generator)
    return noise


@lru_cache(1)  # mmseg's inference_model calls this for each image.
def draw_noise_patterns(draw_count: int, channels: int, seed: int = 0) -> Tensor:
    """The (draw_count, C, 64, 64) Gaussian patterns that every window repeats at inference.

    NumPy's legacy generator draws them, because its stream is frozen for all versions.
    """
    shape = (draw_count, channels, PATTERN_SIZE, PATTERN_SIZE)
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(shape)).float()


def repeat_pattern(pattern: Tensor, batch_size: int, size: Sequence[int]) -> Tensor:
    """Tile a (C, 64, 64) pattern to (batch_size, C, *size), in channels-last order."""
    rows, columns = (torch.arange(n, device=pattern.device) % PATTERN_SIZE for n in size)
    tiled = pattern.permute(1, 2, 0).index_select(0, rows).index_select(1, columns)
    return tiled.expand(batch_size, -1, -1, -1).permute(0, 3, 1, 2)
