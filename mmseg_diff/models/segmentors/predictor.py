"""A segmentor's tuned inference on batches of windows."""

from collections.abc import Callable
from functools import partial
from itertools import product
from math import isqrt, prod
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmseg_diff.compat import set_compiler_stance
from mmseg_diff.geo.bands import Bands
from mmseg_diff.limits import MAX_WINDOW
from mmseg_diff.models.tuning.convolutions import set_cudnn_benchmark
from mmseg_diff.models.tuning.precision import autocast
from mmseg_diff.tiling.budget import compute_pixel_limit
from mmseg_diff.tiling.settings import WindowSettings


class WindowModel(Protocol):
    """What a :class:`WindowPredictor` requires of a segmentor."""

    bands: Bands
    num_classes: int
    window_size: Tensor
    tuned: bool
    compile_choice: bool | str
    data_preprocessor: Any

    @property
    def test_cfg(self) -> WindowSettings: ...
    @property
    def device(self) -> torch.device: ...
    def draw_noise(self, seed: int) -> Tensor | None: ...
    def compute_window_logits(self, inputs: Tensor, noise: Tensor | None) -> Tensor: ...
    def list_repeated_parts(self) -> list[nn.Module]: ...


class WindowPredictor:
    """Maps (B, channels, h, w) windows to class probabilities.

    Args:
        flips: Average over the window and its two mirror images.
        samples: The number of noise draws to average over.

    Attributes:
        build_grid: Maps a scene's (height, width) to its windows.
        depth: The number of input channels plus the number of classes.
        pixel_limit: The result of :func:`compute_pixel_limit`.
    """

    def __init__(self, model: WindowModel, flips: bool = False, samples: int = 1) -> None:
        self.model, self.depth = model, model.bands.channels + model.num_classes
        self.pixel_limit = compute_pixel_limit(self.depth)
        self.build_grid = partial(
            model.test_cfg.build_grid,
            trained_window=model.window_size.tolist(),
            unit=model.data_preprocessor.size_divisor,
            side_limit=isqrt(self.pixel_limit) if self.pixel_limit else MAX_WINDOW,
        )
        noises = [model.draw_noise(seed) for seed in range(samples)]
        self._passes = list(product([(), (2,), (3,)] if flips else [()], noises))
        self._predict: Callable[..., Tensor] = self._compute_probabilities
        self._compiled_batch_sizes: dict[tuple[int, ...], int] = {}

    def get_batch_size(self, window: tuple[int, int]) -> int:
        pixel_budget = (32 if self.model.device.type == "cuda" else 16) * 256 * 256
        pixel_budget = min(pixel_budget, self.pixel_limit or pixel_budget)
        default = max(pixel_budget // prod(max(side, 64) for side in window), 1)
        return self._compiled_batch_sizes.get(window) or self.model.test_cfg.batch_size or default

    def compile(self, window: tuple[int, int], batch_size: int) -> None:
        """Compile for one shape of batch. Windows of other sizes still run eagerly."""
        self._compiled_batch_sizes = {window: batch_size}
        for part in (parts := self.model.list_repeated_parts()):
            part.compile(dynamic=False)
        if not parts:
            mode = "reduce-overhead" if self.model.device.type == "cuda" else None
            self._predict = torch.compile(self._compute_probabilities, dynamic=False, mode=mode)

    def _compute_probabilities(self, windows: Tensor, noise: Tensor | None) -> Tensor:
        return self.model.compute_window_logits(windows, noise).softmax(1)

    @torch.no_grad()
    def __call__(self, windows: Tensor) -> Tensor:
        count, compiled_count = len(windows), self._compiled_batch_sizes.get(windows.shape[2:], 0)
        if count < compiled_count:  # A smaller last batch would compile again.
            windows = F.pad(windows, (0, 0, 0, 0, 0, 0, 0, compiled_count - count))
        total: Any = 0
        with (
            # Parts that were compiled for another size, or for training, would compile again.
            set_compiler_stance("default" if compiled_count else "force_eager"),
            set_cudnn_benchmark(compiled_count > 0),
            autocast(self.model.device, self.model.tuned),
            torch.random.fork_rng(devices=[]),
        ):
            torch.default_generator.manual_seed(0)  # SegNeXt draws random numbers.
            for axes, noise in self._passes:
                values = self._predict(windows.flip(axes) if axes else windows, noise)[:count]
                if len(self._passes) == 1:
                    return values
                total = total + values.flip(axes) / len(self._passes)
        return total
