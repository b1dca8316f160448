"""Muon (Jordan et al. 2024) for a network's small matrices, and AdamW for the rest of it."""

from collections import defaultdict
from functools import reduce
from typing import Any

import torch
from mmseg.registry import OPTIMIZERS
from torch import Tensor

from mmseg_diff.models.tuning.precision import has_fast_bf16

_MIN_MATRIX_SIDE = 4  # Excludes depthwise convolutions.
# Each step maps a singular value s to a s + b s^3 + c s^5. These are modded-nanogpt's and timm's.
_NEWTON_SCHULZ_COEFFICIENTS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Move the singular values of (N, rows, columns) matrices towards 1, by Newton-Schulz."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = (x.bfloat16() if has_fast_bf16(x.device.type) else x).contiguous()
    if x.dtype != torch.bfloat16 and x.shape[2] >= 2 * x.shape[1]:
        return _compose_steps(x @ x.mT) @ x
    for a, b, c in _NEWTON_SCHULZ_COEFFICIENTS:
        gram = x @ x.mT
        x = torch.baddbmm(x, gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _compose_steps(gram: Tensor) -> Tensor:
    """Return the product of all steps, from the Gram matrix alone.

    For a wide matrix this takes up to half the operations. It is unstable in bf16.
    """
    factors: list[Tensor] = []
    for a, b, c in _NEWTON_SCHULZ_COEFFICIENTS:
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(gram.baddbmm(gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return reduce(torch.bmm, reversed(factors))


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """Muon's steps are scaled to the size of AdamW's, so that one learning rate serves both.

    torch's and timm's Muon take one matrix at a time, in bf16 even where that is emulated.

    Args:
        matrix_momentum: Muon's Nesterov momentum. A group without one is plain AdamW.
        largest: The maximum element count for Muon, whose cost is superlinear. Others use AdamW.
    """

    def __init__(
        self, params: Any, matrix_momentum: float = 0.9, largest: int = 1 << 19, **options: Any
    ) -> None:
        super().__init__(params, **options)
        self.largest = largest
        self._step_supports_amp_scaling = False  # So that a GradScaler unscales the gradients.
        for group in self.param_groups:
            group.setdefault("matrix_momentum", matrix_momentum)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in group["params"] if group.get("matrix_momentum") else ():
                is_small_matrix = weight.ndim > 1 and weight.numel() <= self.largest
                if (
                    is_small_matrix
                    and min(weight.shape[:2]) >= _MIN_MATRIX_SIDE
                    and weight.grad is not None
                ):
                    weights_by_shape[weight.shape].append(weight)
            for weights in weights_by_shape.values():
                self._step_matrices(weights, group)
        super().step()

    def _step_matrices(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Update weights of one shape together, and clear their gradients so AdamW skips them."""
        momentum, directions = group["matrix_momentum"], []
        for weight in weights:
            state, gradient, weight.grad = self.state[weight], weight.grad, None
            assert gradient is not None
            if not state:  # AdamW expects a step in every state that it loads.
                state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
            average = state["exp_avg"].lerp_(gradient, 1 - momentum)
            directions.append(gradient.lerp(average, momentum).flatten(1))
        updates = orthogonalise(torch.stack(directions))
        for weight, update in zip(weights, updates, strict=True):
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.view_as(weight), alpha=0.2 * group["lr"] * max(update.shape) ** 0.5)
