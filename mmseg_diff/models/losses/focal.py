"""Focal loss over a softmax (LULC-SegNet, eq. 15)."""

from mmseg.registry import MODELS
from torch import Tensor

from mmseg_diff.models.losses.base import PixelLoss


@MODELS.register_module()
class SoftmaxFocalLoss(PixelLoss):
    """The mean of -(1 - p) ** gamma * log p over valid pixels. mmseg's ``FocalLoss`` is sigmoid."""

    default_name = "loss_focal"

    def __init__(
        self, loss_weight: float = 1.0, gamma: float = 2.0, loss_name: str | None = None
    ) -> None:
        super().__init__(loss_weight, loss_name)
        self.gamma = gamma

    def compute_loss(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        log_probability = logits.log_softmax(1).gather(1, labels[:, None])[:, 0]
        focal_weight = (-log_probability.expm1()).clamp(min=1e-12) ** self.gamma
        return -(focal_weight * log_probability * weights).sum() / weights.sum().clamp(min=1e-12)
