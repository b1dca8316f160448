"""The choice between bf16 and float32."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch


@cache
def has_fast_bf16(device_type: str) -> bool:
    """Whether the hardware has native bf16 multiplication. Emulating it is slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def autocast(device: torch.device, tuned: bool) -> AbstractContextManager:
    """bf16 where it is fast. Elsewhere, an outer autocast such as ``--amp``'s stays in force."""
    use_bf16 = tuned and has_fast_bf16(device.type)
    return torch.autocast(device.type, torch.bfloat16) if use_bf16 else nullcontext()
