"""The contract of a denoiser, and its binding to the features of one batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mmseg_diff.diffusion.schedule import Stage
from mmseg_diff.resampling import resize

type Encoder = Callable[[Tensor], Sequence[Tensor]]


class Denoiser(nn.Module, ABC):
    """The network that ``RecursiveDenoisingHead`` calls at each stage.

    Its constructor gets ``num_classes`` and ``in_channels``, the widths of the feature levels,
    finest first. Only :meth:`forward` has no default.

    Attributes:
        encodes_each_scale: Resize the window to each scale and encode it there, instead of once.
    """

    encodes_each_scale = False

    def size_divisor(self, coarsest_stride: int) -> int:
        """Return the number to whose multiples the window's sides are padded."""
        return coarsest_stride

    def condition(self, features: Sequence[Tensor], stage: Stage, size: Sequence[int]) -> Any:
        """Return what all steps at one scale share. ``size`` is the state's (h, w) there."""
        return resize(features[0], size)

    @abstractmethod
    def forward(self, noisy: Tensor, level: Tensor, condition: Any) -> Tensor:
        """Return an estimate (B, C, h, w) of the one-hot label: probabilities, not logits.

        Args:
            noisy: The noisy state (B, C, h, w), with values from 0 to 1.
            level: The noise level, of shape (1,), from 1 down to 0.
            condition: The result of :meth:`condition` at this scale.
        """


class ConditionedDenoiser:
    """A denoiser for one batch of windows, which computes each scale's condition only once.

    Attributes:
        sizes: The state's (h, w) at each scale.
        features: The features of the last stage that ran.
    """

    def __init__(
        self, denoiser: Denoiser, encode: Encoder, inputs: Tensor, strides: Sequence[int]
    ) -> None:
        self._denoiser, self._encode, self.inputs = denoiser, encode, inputs
        self._strides = strides
        self.sizes = [[side // stride for side in inputs.shape[2:]] for stride in strides]
        self.features = () if denoiser.encodes_each_scale else encode(inputs)
        self._conditions: dict[int, tuple[Sequence[Tensor], Any]] = {}

    def __call__(self, stage: Stage, noisy: Tensor, level: Tensor) -> Tensor:
        if stage.scale not in self._conditions:
            if self._denoiser.encodes_each_scale:
                self.features = self._encode(F.avg_pool2d(self.inputs, self._strides[stage.scale]))
            condition = self._denoiser.condition(self.features, stage, self.sizes[stage.scale])
            self._conditions[stage.scale] = self.features, condition
        self.features, condition = self._conditions[stage.scale]
        return self._denoiser(noisy, level, condition=condition)
