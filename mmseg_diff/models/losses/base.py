"""mmseg's calling convention for a loss."""

from typing import Any

import torch
from torch import Tensor, nn


class PixelLoss(nn.Module):
    """Calls :meth:`compute_loss` in float32 outside autocast, with zero weight if ignored."""

    default_name: str

    def __init__(self, loss_weight: float = 1.0, loss_name: str | None = None) -> None:
        super().__init__()
        self.loss_weight, self.loss_name = loss_weight, loss_name or self.default_name

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = 255,
        **unused: Any,
    ) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            logits = logits.flatten(2).to(torch.promote_types(logits.dtype, torch.float32))
            valid = labels.flatten(1) != ignore_index
            weights = valid if weight is None else valid * weight.flatten(1)
            value = self.compute_loss(logits, labels.flatten(1) * valid, weights.to(logits.dtype))
        return self.loss_weight * value.to(logits.dtype)

    def compute_loss(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """The loss of (B, C, n) logits against (B, n) labels, with (B, n) weights."""
        raise NotImplementedError


def sum_by_class(labels: Tensor, values: Tensor, num_classes: int) -> Tensor:
    """For each class, the sum of the (B, n) values over its pixels."""
    totals = values.new_zeros(len(labels), num_classes, dtype=torch.float64)
    return totals.scatter_add(1, labels, values.double()).sum(0)


def flatten_to_points(logits: Tensor) -> Tensor:
    """Each pixel as a point of the simplex: (B, C, n) logits to (B * n, C) probabilities."""
    return logits.softmax(1).mT.flatten(0, 1)
