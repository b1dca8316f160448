"""Discrepancies over random projections, which PKDiff's Table 5 compares with."""

import numpy as np
import torch
from mmseg.registry import MODELS
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mmseg_diff.models.losses.base import PixelLoss, flatten_to_points


class SlicedDiscrepancy(PixelLoss):
    """The mean over Gaussian directions of a distance between projected valid pixels."""

    def __init__(
        self, loss_weight: float = 1.0, projections: int = 10, loss_name: str | None = None
    ) -> None:
        super().__init__(loss_weight, loss_name)
        self.projections = projections

    def compute_loss(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        valid = weights.flatten() > 0
        points, labels = flatten_to_points(logits)[valid], labels.flatten()[valid]
        if len(points) < 2:
            return points.sum() * 0
        directions = torch.randn(self.projections, points.shape[1]).to(points)
        # Recomputing each slice in the backward pass keeps the memory at one slice's.
        distances = [
            checkpoint(self.compute_distance, points, labels, direction, use_reentrant=False)
            for direction in directions
        ]
        return torch.stack(distances).mean()

    def compute_distance(self, points: Tensor, labels: Tensor, direction: Tensor) -> Tensor:
        raise NotImplementedError


@MODELS.register_module()
class SlicedMMDLoss(SlicedDiscrepancy):
    """Eq. 24 by Monte Carlo, with sigma = 1.

    In one dimension the Gaussian kernel mean is the characteristic function under a Gaussian
    weight, so quadrature replaces the sums over pairs.
    """

    default_name = "loss_sliced_mmd"

    def compute_distance(self, points: Tensor, labels: Tensor, direction: Tensor) -> Tensor:
        nodes, quadrature_weights = (  # The integrand is even, so the positive half suffices.
            torch.from_numpy(half[12:]).to(points.device)
            for half in np.polynomial.hermite_e.hermegauss(24)
        )
        quadrature_weights, point_count = (
            (quadrature_weights / quadrature_weights.sum()).repeat(2),
            len(points),
        )

        def compute_fourier_features(values: Tensor) -> Tensor:
            angles = values[:, None] * nodes.to(values.dtype)
            return torch.cat([angles.cos(), angles.sin()], 1)

        predicted = compute_fourier_features(points @ direction).mean(0).double()
        class_fractions = torch.bincount(labels, minlength=len(direction)).double() / point_count
        target = class_fractions @ compute_fourier_features(direction).double()
        within_terms = quadrature_weights @ (predicted.square() + target.square())
        return quadrature_weights @ (predicted - target).square() + (within_terms - 2) / (
            point_count - 1
        )


@MODELS.register_module()
class SlicedWassersteinLoss(SlicedDiscrepancy):
    """The squared 2-Wasserstein distance along unit directions."""

    default_name = "loss_swd"

    def compute_distance(self, points: Tensor, labels: Tensor, direction: Tensor) -> Tensor:
        direction = direction / direction.norm()
        return (
            ((points @ direction).sort().values - direction[labels].sort().values).square().mean()
        )
