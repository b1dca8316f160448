"""Fitting a backbone's stem convolution, and its pretrained kernel, to bands other than RGB."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from inspect import signature
from typing import Any

import torch.nn.functional as F
from timm.models import adapt_input_conv
from torch import Tensor, nn

from mmseg_diff.errors import InputError


def resize_input_channels(kernel: Tensor, channel_count: int) -> Tensor:
    """Truncate or zero-pad the input channels of ``kernel`` to ``channel_count``."""
    return F.pad(kernel, (0, 0, 0, 0, 0, channel_count - kernel.shape[1]))


def get_channel_argument(backbone_class: type | None) -> str | None:
    """The constructor argument that sets the input channels, or None if they are hard-coded."""
    if backbone_class is None:
        return None  # The registry reports the unknown type when it builds the backbone.
    parameters = signature(backbone_class).parameters
    takes_keywords = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    default = "in_channels" if takes_keywords else None
    return next((name for name in ("in_channels", "in_chans") if name in parameters), default)


def resize_hard_coded_stem(backbone: nn.Module, channel_count: int) -> None:
    """Give ``channel_count`` inputs to a backbone with no argument for it, such as MobileNetV3."""
    if get_channel_argument(type(backbone)) is None:
        stem = next((m for m in backbone.modules() if isinstance(m, nn.Conv2d)), None)
        if stem is not None and stem.in_channels == 3:
            stem.in_channels = channel_count
            stem.weight.data = adapt_input_conv(channel_count, stem.weight.data)


@contextmanager
def adapt_stem_weights(
    backbone: nn.Module, channel_count: int, optical_count: int
) -> Iterator[None]:
    """Within this context, any state dict loaded into ``backbone`` has its stem kernels adapted.

    A kernel with three input channels is taken as RGB. As in timm, it is summed for one optical
    band, and repeated and rescaled for other counts. Channels beyond ``optical_count`` (height)
    start at zero. A pre-hook does this, because torch's loader, mmengine's and the backbones' own
    have only ``_load_from_state_dict`` in common.
    """

    def adapt_kernel(stem: nn.Conv2d, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        kernel = state_dict.get(key := f"{prefix}weight")
        if kernel is None or kernel[:, 0].shape != stem.weight[:, 0].shape:
            return
        # A kernel for two bands and height has three channels too, of which the last is zero.
        if kernel.shape[1] == 3 != optical_count and kernel[:, -1].any():
            kernel = adapt_input_conv(optical_count, kernel)
        if kernel.shape[1] not in (optical_count, channel_count):
            raise InputError(
                f"The pretrained {key} has {kernel.shape[1]} input channels, and the data has "
                f"{optical_count} optical bands. Use weights for RGB or for these bands."
            )
        state_dict[key] = resize_input_channels(kernel, channel_count)

    with ExitStack() as hooks:
        for module in backbone.modules():
            if isinstance(module, nn.Conv2d) and module.weight.shape[1] == channel_count:
                hooks.enter_context(module.register_load_state_dict_pre_hook(adapt_kernel))
        yield
