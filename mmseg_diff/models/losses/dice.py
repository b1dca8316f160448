"""Dice loss as P-MSDiff defines it (eq. 18)."""

import torch
from mmseg.registry import MODELS
from torch import Tensor

from mmseg_diff.models.losses.base import PixelLoss, sum_by_class


@MODELS.register_module()
class ClassDiceLoss(PixelLoss):
    """The mean over classes of one minus the soft Dice score of the whole batch.

    mmseg's ``DiceLoss`` pools the classes and counts ignored pixels. Here a class that the batch
    lacks is left out of the mean, since its score is zero whatever the prediction.

    Args:
        squared: Square the probabilities in the denominator. False is LULC-SegNet's eq. 16.
    """

    default_name = "loss_dice"

    def __init__(
        self, loss_weight: float = 1.0, squared: bool = True, loss_name: str | None = None
    ) -> None:
        super().__init__(loss_weight, loss_name)
        self.squared = squared

    def compute_loss(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        probabilities, class_count = logits.softmax(1), logits.shape[1]
        target_probabilities = probabilities.gather(1, labels[:, None])[:, 0]
        intersection = sum_by_class(labels, target_probabilities * weights, class_count)
        target_area = sum_by_class(labels, weights, class_count)
        mass = probabilities.square() if self.squared else probabilities
        predicted_area = torch.bmm(mass, weights[..., None]).sum((0, 2))
        class_losses = 1 - 2 * intersection / (predicted_area + target_area).clamp(min=1e-12)
        is_present = target_area > 0
        return (class_losses * is_present).sum() / is_present.sum().clamp(min=1)
