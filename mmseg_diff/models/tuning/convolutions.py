"""The memory format and the kernels of convolutions."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from timm.layers import GELU
from torch import Tensor, nn


@contextmanager
def set_cudnn_benchmark(enabled: bool) -> Iterator[None]:
    """cuDNN's search for the fastest kernels costs seconds for each new shape of input."""
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous


def _train_in_float32(convolution: nn.Module, maps: Tensor) -> Tensor:
    """oneDNN's bf16 weight gradient of a dilated depthwise convolution is wrong, or not finite."""
    forward = partial(type(convolution).forward, convolution)  # A subclass may pad its input.
    if maps.device.type != "cpu" or not convolution.training:
        return forward(maps)
    with torch.autocast("cpu", enabled=False):
        return forward(maps.float())


class _ChannelsLastGELU(nn.Module):
    """torch gives oneDNN's GELU, which is faster on a CPU, only contiguous tensors."""

    def forward(self, maps: Tensor) -> Tensor:
        if maps.is_contiguous():
            return F.gelu(maps)
        return F.gelu(maps.movedim(1, -1)).movedim(-1, 1)


def tune_convolutions(model: nn.Module) -> None:
    """Make the convolutions channels-last, and train dilated depthwise ones in float32."""
    for module in model.modules():
        if type(module) is GELU:
            module.__class__ = _ChannelsLastGELU
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        is_depthwise = isinstance(module, nn.Conv2d) and module.groups == module.in_channels
        if is_depthwise and module.dilation != (1, 1):
            module.forward = partial(_train_in_float32, module)
